"""What a message states. From "Where do I live?" a model would extract a wrong answer."""

import re

import sentencex

_OWN = r"(?:I|my|we|our)\b"
_SINCE = r"(?:since|because|as|now that|given that|seeing that)"
_ASKS = (
    r"(?:what|where|when|who|which|why|how|can|could|would|will|should|do|does|did|is|are|any|"
    r"remember|ok|okay|you know)\b"
)
_TELLS = (
    r"(?:(?:can|could|would|will|do) you (?:please |also |just )*"
    r"(?:remember|note|make a note|keep in mind|bear in mind|save|believe|know)|"
    r"(?:did|have) I (?:ever )?(?:tell you|told you|mention|mentioned)|did you know)"
)
_CLAUSE = r"(?:I|we)\b.+|(?:my|our) .+ (?:is|are|was|were|has|have) .+"
_TOLD = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"\b{_TELLS}(?: for me)?(?: that (?=\S+ \S+ )|: | (?={_CLAUSE}))(.+?)(?:,? please)?\?",
        rf"^(?:{_SINCE} )?({_OWN}.*?)(?:[,;:]| [-–—]) (?:so |and |but )?{_ASKS}",
        rf"(?:, (?:since|as)|,? (?:because|now that|given that)) ({_OWN}.+?)\?",
    )
]
_LONGEST = 1000  # characters of a question that are searched for a statement


def _told(sentence: str) -> str:
    if not sentence.rstrip("!").endswith(("?", "？")):
        return sentence
    found = (pattern.search(sentence[:_LONGEST]) for pattern in _TOLD)
    return next((f"{match[1]}." for match in found if match), "")


def statements(text: str) -> str:
    """Without its questions, but with any fact that one of them tells."""
    sentences = (s.strip() for line in text.split("\n") for s in sentencex.segment("en", line))
    return " ".join(filter(None, map(_told, sentences)))
