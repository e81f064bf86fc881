"""The terms by which a text is searched, in any script."""

import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import regex

from jaxmem.data.dates import parse_day, spell

# Korean has spaces, but joins particles to its words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?P<run>[{_UNSPACED}]+)|[\w--[{_UNSPACED}]]+", regex.V1)
_PART = regex.compile(r"\p{Lu}+(?!\p{Ll})|\p{Lu}?[\p{Ll}\p{Lo}\p{M}]+|\d+")
_ACCENTS = regex.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u00ad]")
_STROKED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_HIRAGANA = {katakana: katakana - 0x60 for katakana in range(0x30A1, 0x30F7)}
_IN_PARTS = regex.compile(r"\b(?:[A-Za-z]+-[A-Za-z]+|\d{3,}(?:[ -]\d{3,})+)\b")
_ISO_DATE = regex.compile(r"\b\d{4}-\d\d-\d\d\b")
_NAMES = {"will": "Will", "don": "Don", "it": "IT", "us": "US"}  # in a query with no capitals
_ASKING = {"who", "what", "which", "where", "when", "how", "why", "is", "does", "do", "did", "the"}


@cache
def _stemmer() -> Any:
    from nltk.stem import PorterStemmer  # it takes over a second to import

    return PorterStemmer()


@lru_cache(maxsize=100_000)
def stem(word: str) -> str:
    return _stemmer().stem(word)


@cache
def _stopwords() -> frozenset[str]:
    from bm25s.stopwords import STOPWORDS_EN_PLUS  # importing it starts JAX's devices

    return frozenset(STOPWORDS_EN_PLUS)


def _plain(text: str) -> str:
    """Without accents, in one Unicode form, and with each ISO date spelled out too."""
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).translate(_HIRAGANA)
    text = unicodedata.normalize("NFC", bare)
    return _ISO_DATE.sub(lambda m: f"{m[0]} {spell(d)}" if (d := parse_day(m[0])) else m[0], text)


def _of_word(word: regex.Match[str]) -> Iterator[str]:
    if word["run"]:
        letters = regex.findall(r"\X", word[0])
        yield from map("".join, pairwise(letters))
        yield from (
            x for x in letters if len(letters) == 1 or regex.match(r"[\p{Han}\p{Hangul}]", x)
        )
        return
    for part in dict.fromkeys([word[0], *_PART.findall(word[0])]):
        if (folded := part.casefold().translate(_STROKED)) not in _stopwords():
            yield stem(folded)
        elif part != folded and len(part) > 1:  # it may be a name, such as Will or IT
            yield part


def _joined(text: str) -> list[str]:
    """Wi-Fi as wifi too, and a telephone's number without its spaces."""
    return [stem(regex.sub("[- ]", "", x).casefold()) for x in _IN_PARTS.findall(text)]


def terms(text: str) -> list[str]:
    """Stems of words and of the parts of identifiers, and bigrams where words have no spaces."""
    text = _plain(text)
    return [term for word in _WORD.finditer(text) for term in _of_word(word)] + _joined(text)


def query_terms(query: str, *, joined: bool = True) -> list[str]:
    """A stop word counts only as a name: by its capitals or its 's, or if it stands alone."""
    found, names, text = list[str](), list[str](), _plain(query)
    for word in _WORD.finditer(text):
        folded, before = word[0].casefold(), text[: word.start()].rstrip()
        if folded not in _stopwords():
            found += _of_word(word)
        elif len(folded) > 1 and folded not in _ASKING:
            names += [folded.title(), folded.upper()]
            owns = text.startswith(("'s", "’s"), word.end()) and folded not in ("it", "that", "he")
            if owns or word[0].isupper() or (word[0].istitle() and before[-1:] not in ".!?:"):
                found.append(word[0].title() if owns and word[0].islower() else word[0])
            elif text.islower() and folded in _NAMES:
                found.append(_NAMES[folded])
    return found + _joined(text) * joined or names
