"""Which questions ask the same thing, so that a later answer replaces an earlier one."""

import re

_PRESENT = re.compile(
    r" (?:now|nowadays|these days|currently)\b"
    r"|(\b(?:my|your|his|her|its|our|their)|['’]s) (?:new|current)\b"
)


def topic(question: str) -> str:
    """The same for "Where does Noor live?" and for "Where does noor live now?".

    Only first letters lose their case, since a mW is not a MW.
    """
    plain = re.sub(r"\w+", lambda w: w[0].lower() if w[0].istitle() else w[0], question)
    return _PRESENT.sub(r"\1", " ".join(plain.split())).rstrip("? ")
