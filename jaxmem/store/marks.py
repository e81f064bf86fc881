"""Keeps what was forgotten out when its file is read again, by hashes of its words.

A passage is known by each of its sentences, whatever punctuation, wrapping or list marker is around
their words. So it stays out when its paragraph or its row grows, or when it becomes a heading.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from jaxmem.data.files import digest
from jaxmem.data.statements import sentences
from jaxmem.store.log import Entry, Mark, Source, pair_id

_WORD = re.compile(r"\w+")
_MARKER = r"^[ \t]*(?:[-*+] |\d+[.)] )?(?:\[[ xX]\] )?"
_LEFT_OVER = re.compile(rf"{_MARKER}[\W_]*$\n?", re.MULTILINE)
_DISTINCTIVE = 3  # words. Fewer, with no digit, count only as a whole sentence.


def _hash(words: Iterable[str]) -> str:
    return digest(" ".join(words).casefold())[:8]


def _sentences(text: str) -> list[list[str]]:
    bare = re.sub(_MARKER, "", text, flags=re.MULTILINE)
    return list(filter(None, map(_WORD.findall, sentences(bare))))


def sentence_hashes(entry: Entry) -> list[str]:
    return list(map(_hash, _sentences(entry.text))) if entry.text else [whole_hash(entry)]


def whole_hash(entry: Entry) -> str:
    """Of a message or a ready pair, which do not grow. A file's name may give them their time."""
    return digest(entry.role, entry.name, entry.text)[:8] if entry.text else pair_id(entry.pairs[0])


def _heading(entry: Entry, source: str) -> str:
    last = entry.name.rpartition(" > ")[2]
    return _hash([last] * (last != Path(source).stem.replace("_", " ")))


def marked(source: Source, entry: Entry) -> Source:
    """With the entry as forgotten."""
    if entry.role or not (found := _sentences(entry.text)):
        return replace(source, forgotten=(*source.forgotten, whole_hash(entry)))
    mark = Mark(_heading(entry, source.name), tuple((len(x), _hash(x)) for x in found))
    return replace(source, marks=(*source.marks, mark))


def _cut(text: str, wanted: Sequence[tuple[int, str]]) -> tuple[str, list[tuple[int, str]]]:
    """The text without each sentence's first occurrence, and the sentences that it lacks."""
    lacking = []
    for count, hashed in wanted:
        words = list(_WORD.finditer(text))
        runs = (words[n : n + count] for n in range(len(words) - count + 1))
        run = next((run for run in runs if _hash(x[0] for x in run) == hashed), None)
        if run is None or not (
            count >= _DISTINCTIVE
            or any(map(str.isdigit, text[run[0].start() : run[-1].end()]))
            or hashed in map(_hash, _sentences(text))
        ):
            lacking.append((count, hashed))
            continue
        rest = text[: run[0].start()] + text[run[-1].end() :].lstrip(".!?,;: ")
        text = _LEFT_OVER.sub("", rest).strip(" ;>\n")
    return text, lacking


def without_marked_headings(entries: Sequence[Entry], source: Source) -> list[Entry]:
    wanted = [x for mark in source.marks for x in mark.sentences if x[0] > 1]
    cut = {name: _cut(name, wanted)[0] for name in {entry.name for entry in entries}}
    return [replace(x, name=cut[x.name]) if x.text and not x.role else x for x in entries]


def without_marked(entries: Sequence[Entry], source: Source) -> list[Entry]:
    """Each mark acts once, so the same words may still be said of something else.

    Under another heading than its own, a mark needs all of its sentences in one passage.
    """
    left, kept = Counter(source.forgotten), list[Entry]()
    for entry in entries:
        # Format 1 kept a message's fingerprint.
        if left and (gone := [x for x in (whole_hash(entry), entry.fingerprint) if left[x]]):
            left[gone[0]] -= 1
        else:
            kept.append(entry)
    texts = {n: entry.text for n, entry in enumerate(kept) if entry.text and not entry.role}
    for mark in source.marks:
        wanted = list(mark.sentences)
        for n in (n for n in texts if _heading(kept[n], source.name) == mark.heading):
            texts[n], wanted = _cut(texts[n], wanted)
        for n in texts if len(wanted) == len(mark.sentences) else ():
            if not (found := _cut(texts[n], wanted))[1]:
                texts[n] = found[0]
                break
    rest = (replace(entry, text=texts.get(n, entry.text)) for n, entry in enumerate(kept))
    return [entry for entry in rest if entry.text or entry.pairs]
