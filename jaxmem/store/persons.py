"""Rewords a question between "I" and the asker's name, since pairs are written in both ways."""

import re

_AUXILIARIES = {"do": "does", "am": "is", "have": "has", "don't": "doesn't"}
_CONTRACTIONS = {"m": "is", "ve": "has", "ll": "will", "d": "would"}
_FIRST_PERSON = re.compile(
    rf"\b(?:(?P<verb>{'|'.join(_AUXILIARIES)}) i|i['’](?P<short>m|ve|ll|d)|(?P<own>my|mine)"
    r"|(?<!tell )(?<!remind )(?<!give )(?<!show )me|myself|i)\b(?![-.]\w)",
    re.IGNORECASE,
)


def other_person(question: str, name: str) -> str:
    """ "Where do I live?" for "Where does Noor live?", and the reverse. Empty if it has neither."""

    def third(match: re.Match[str]) -> str:
        if match["verb"]:
            return f"{_AUXILIARIES[match['verb'].lower()]} {name}"
        if match["short"]:
            return f"{name} {_CONTRACTIONS[match['short'].lower()]}"
        return f"{name}'s" if match["own"] else name

    def first(match: re.Match[str]) -> str:
        verbs = {theirs: mine for mine, theirs in _AUXILIARIES.items()}
        if match["own"]:
            return f"{match['verb']} my" if match["verb"] else "my"
        return f"{verbs[match['verb'].lower()]} I" if match["verb"] else "I"

    if not name:
        return ""
    reworded, changes = _FIRST_PERSON.subn(third, question)
    if not changes:
        verb = "|".join(_AUXILIARIES.values())
        named = rf"\b(?:(?P<verb>{verb}) )?{re.escape(name)}\b(?P<own>['’]s)?"
        reworded, changes = re.subn(named, first, question, flags=re.IGNORECASE)
    return reworded if changes else ""
