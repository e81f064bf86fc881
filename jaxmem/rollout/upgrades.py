"""What the settings that version 0.1 stored mean today."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxmem.data.files import digest, read_json_object
from jaxmem.errors import require
from jaxmem.rollout.agents import DecodeConfig
from jaxmem.settings import as_assignments, flatten, override

T = TypeVar("T")
_NEW_DEFAULTS = ("rule", "answering.hits", "extraction.answer_tokens", "prompts.extract.examples")
_OLD_HITS, _OLD_ANSWER_TOKENS, _OLD_EXAMPLES = 5, 12, "0eb99b074e9f01d4"


def _is_old(stored: Mapping[str, Any]) -> bool:
    return "rule" in stored and "extraction.adapter" not in stored


def are_old_examples(value: Any) -> bool:
    """Whether these are the examples that the extraction prompt had by default."""
    return digest(value) == _OLD_EXAMPLES


def with_todays_hits(described: Mapping[str, Any]) -> Mapping[str, Any]:
    """An agent of version 0.1 that had the default number of hits is today's with the default."""
    is_old = described.get("hits") == _OLD_HITS and "reader" not in described
    return {**described, "hits": DecodeConfig.hits} if is_old else described


def as_begun(settings: T, *headers: Path) -> T:
    """A run of version 0.1 goes on under the defaults that it began with, and with no adapter."""
    runs = (read_json_object(path).get("config") for path in headers if path.is_file())
    stored = next((run for run in runs if isinstance(run, dict)), {})
    if not _is_old(stored):
        return settings
    now, usual = flatten(settings), flatten(type(settings)())
    old = {key: stored[key] for key in _NEW_DEFAULTS if key in stored}
    require(":" not in str(old.get("rule")), "The stored run is damaged: it names a rule's module.")
    old |= {"extraction.adapter": "", "answering.reader": ""}
    return override(settings, as_assignments({k: v for k, v in old.items() if now[k] == usual[k]}))


def without_old_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A memory of version 0.1 with the default extraction reads new text as a new one does."""
    key, tokens = "prompts.extract.examples", "extraction.answer_tokens"
    old = {
        key: are_old_examples(stored.get(key)),
        tokens: stored.get(tokens) == _OLD_ANSWER_TOKENS,
    }
    return {k: value for k, value in stored.items() if not (_is_old(stored) and old.get(k))}
