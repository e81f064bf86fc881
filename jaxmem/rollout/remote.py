"""Extraction by any chat endpoint, on the host. Its pairs then enter the scan ready-made."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from jaxmem.data.endpoint import CutOffError, Endpoint, EndpointError, without_thinking
from jaxmem.data.files import digest, read_json, write_text
from jaxmem.data.progress import Report
from jaxmem.errors import InputError
from jaxmem.models.template import filled
from jaxmem.rollout.prompts import EXTRACT_REMOTE

EXTRACTOR = Endpoint(model="default", key_variable="JAXMEM_EXTRACTOR_KEY", max_tokens=1024)
"""With no `url`, the agent's own model extracts."""
_AT_ONCE, _SAVED_TOGETHER = 4, 16
_DATE_LINE = re.compile(r"\A\[.*\]\n")
_WORD = re.compile(r"\w+(?:[-./:,@]\w+)*")  # so that part of a number is not one

Found = list[tuple[str, str]]


def parse_pairs(reply: str, text: str) -> Found:
    """The reply's `question? | answer` lines whose answers have only words of the text."""
    words, pairs = set(_WORD.findall(text.casefold())), dict[str, str]()
    for line in reply.rpartition("</think>")[2].splitlines():
        if found := re.fullmatch(r"\W*(?:\d+[.)] )?([^|]+[?？])[\s*]*\|([^|]+)\|?\s*", line):
            used = set(_WORD.findall(found[2].casefold()))
            if used and used <= words:
                pairs.setdefault(found[1].strip(), found[2].strip())
    return list(pairs.items())


def _ask(endpoint: Endpoint, most: int, span: str) -> Found:
    text = _DATE_LINE.sub("", span).strip()
    prompt = filled(EXTRACT_REMOTE, pairs=str(most), text=json.dumps(text, ensure_ascii=False))
    try:
        return parse_pairs(endpoint.complete(prompt), text)[:most]
    except EndpointError as error:
        # A small model may repeat its pairs without end. Its finished lines are sound.
        cut = error.text if isinstance(error, CutOffError) else ""
        if pairs := parse_pairs(without_thinking(cut).rpartition("\n")[0], text):
            return pairs[:most]
        raise InputError(f"The extractor failed: {error} Run this again to go on.") from error


def remote_pairs(
    endpoint: Endpoint, spans: Sequence[str], most: int, scratch: Path, report: Report
) -> list[Found]:
    """Up to `most` pairs for each span. What has come back is kept in `scratch`, for resuming."""
    found: list[Found] = []
    for first in range(0, len(spans), _SAVED_TOGETHER):
        report("extracting", first, len(spans))
        some = spans[first : first + _SAVED_TOGETHER]
        path = scratch / f"{digest(endpoint.url, endpoint.model, most, some)}.json"
        with suppress(InputError):
            found += [[(q, a) for q, a in pairs] for pairs in read_json(path)]
            continue
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            new = list(pool.map(partial(_ask, endpoint, most), some))
        write_text(path, json.dumps(new), private=True)
        found += new
    return found
