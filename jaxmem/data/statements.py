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
_HAS_VERB = (
    r"(?=[^,;:]*\b(?:is|are|was|were|has|have|had|will|can['’]t|\w+(?:['’]s|[^\Ws]s|ed)) \w)"
)
_NO_SUBJECT = r"(?:if|suppose|say|imagine|assuming|tell|remind|for|in|on|at|with|about|as|of)\b"
_GREETING = re.compile(r"^(?:(?:hi|hey|hello|ok|okay|so|also|btw|well)[,!]? )+", re.IGNORECASE)
_UNMARKED = re.compile(
    r"(?!what (?:is|was) \w+ (?:is|was) )"
    r"(?:(?:what|where|when|who|which|why|how)(?:['’]?s| do| does| did| is| are| was| can| should)"
    r"|(?:do|can|could|should) (?:i|we)|how (?:much|many) \w+ (?:do|did|does)) [^.!,;:]*",
    re.IGNORECASE,
)
_CLAUSE = r"(?:I|we)\b.+|(?:my|our) .+ (?:is|are|was|were|has|have) .+"
_TOLD = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"\b{_TELLS}(?: for me)?(?: that (?=\S+ \S+ )|: | (?={_CLAUSE}))(.+?)(?:,? please)?\?",
        rf"^(?:{_SINCE} )?({_OWN}.*?)(?:[,;:]| [-–—]| so) (?:so |and |but )?{_ASKS}",
        rf"^(?!{_ASKS}|{_NO_SUBJECT})(\S+ {_HAS_VERB}[^,;:]+?)(?:[,;]| so|, so) {_ASKS}",
        rf"(?:, (?:since|as)|,? (?:because|now that|given that)) ({_OWN}.+?)\?",
    )
]
_ABOUT_ME = re.compile(
    r"(?:what|where|when|who|which|how (?:much|many|old))(?:['’]?s (?:my|our)|(?: \w+){0,2}? "
    r"(?:(?:is|are|was|were|do|does|did) (?:my|our)|(?:did|am|was) i|do i (?:live|work)))"
    r"\b(?!.*\b(?:best|options?|wrong|supposed|mean)\b)[^.!?\n,;:]{0,80}\??",
    re.IGNORECASE,
)
_LONGEST = 1000  # characters of a question that are searched for a statement


def _told(sentence: str) -> str:
    asked = _GREETING.sub("", sentence[:_LONGEST])
    if not (sentence.rstrip("!").endswith(("?", "？")) or _UNMARKED.fullmatch(asked)):
        return sentence
    found = (pattern.search(asked) for pattern in _TOLD)
    return next((f"{match[1]}." for match in found if match), "")


def sentences(text: str) -> list[str]:
    found = (s.strip() for line in text.split("\n") for s in sentencex.segment("en", line))
    return list(filter(None, found))


def statements(text: str) -> str:
    """Without its questions, but with any fact that one of them tells."""
    return " ".join(filter(None, map(_told, sentences(text))))


def asks_for_own_fact(text: str) -> bool:
    """As "What is my locker code?" does. It leaves out advice, such as "What should I cook?"."""
    return bool(_ABOUT_ME.fullmatch(_GREETING.sub("", text.strip()[:_LONGEST])))
