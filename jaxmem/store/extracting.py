"""Extracts the pairs of log entries in batches, and saves each batch for resuming."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
from msgspec.structs import replace

from jaxmem.data.files import digest, read_json, write_text
from jaxmem.data.progress import Report
from jaxmem.envs.base import Spans
from jaxmem.errors import InputError
from jaxmem.rollout.agents import seed_key
from jaxmem.rollout.extraction import extract
from jaxmem.rollout.remote import Found, remote_pairs
from jaxmem.store.log import Entry
from jaxmem.store.opening import LoadedModel, extractor_for
from jaxmem.store.settings import MemorySettings, fixed
from jaxmem.store.spans import spans_of
from jaxmem.tokens import Tokens

_SPANS = 32  # in one compiled call, which reads the prompt's examples once

_extract = jax.jit(extract, static_argnames="settings")


@dataclass(frozen=True)
class EntryExtractor:
    """Extracts from each entry independently, so forgetting one leaves the others' pairs valid."""

    base: LoadedModel
    settings: MemorySettings
    seed: int
    scratch: Path

    def with_pairs(
        self, entries: Sequence[Entry], earlier: Iterable[Entry], report: Report
    ) -> tuple[Entry, ...]:
        """An entry that is the same as an `earlier` one takes its pairs, at no cost."""
        known = {_content(entry): list(entry.pairs) for entry in earlier if entry.text}
        new: dict[Entry, Found] = {
            content: [] for content in map(_content, entries) if content not in known
        }
        tokenizer, settings = self.base.tokenizer, self.settings
        spans = [(entry, s.ids) for entry in new for s in spans_of(entry, tokenizer, settings)]
        found = self._found([ids for _, ids in spans], report)
        for (owner, _), pairs in zip(spans, found, strict=True):
            new[owner] += pairs
        known |= new
        return tuple(replace(e, pairs=tuple(known[_content(e)])) if e.text else e for e in entries)

    def _found(self, spans: Sequence[list[int]], report: Report) -> list[Found]:
        if (endpoint := self.settings.extractor).url:
            texts, most = [*map(self.base.tokenizer.decode, spans)], self.settings.extraction.pairs
            return remote_pairs(endpoint, texts, most, self.scratch, report)
        found = []
        for first in range(0, len(spans), _SPANS):
            report("extracting", first, len(spans))
            found += self._saved_or_extracted(spans[first : first + _SPANS])
        return found

    def _saved_or_extracted(self, spans: Sequence[list[int]]) -> list[Found]:
        path = self.scratch / f"{digest(fixed(self.settings), self.seed, spans)}.json"
        with suppress(InputError):
            return [[(q, a) for q, a in pairs] for pairs in read_json(path)]
        found = self._extracted(spans)
        write_text(path, json.dumps(found), private=True)
        return found

    def _extracted(self, spans: Sequence[list[int]]) -> list[Found]:
        settings, padded = self.settings, [*spans, *[[]] * (_SPANS - len(spans))]
        seeds = jnp.array([int(digest(ids)[:7], 16) for ids in padded])
        pairs, _ = _extract(
            settings.extraction,
            extractor_for(self.base, settings.agent("notes")),
            self.base.model,
            {},
            Spans(Tokens.batch(padded, settings.span_tokens), seeds, None),
            task=Tokens.empty(0),
            earlier=Tokens.empty(0),
            key=seed_key(self.seed),
        )
        questions, answers = (
            [self.base.tokenizer.decode(ids).strip() for ids in half.to_lists()]
            for half in (pairs.questions, pairs.answers)
        )
        flat, each = list(zip(questions, answers, strict=True)), settings.extraction.pairs
        return [list(filter(all, flat[n * each : (n + 1) * each])) for n in range(len(spans))]


def _content(entry: Entry) -> Entry:
    return replace(entry, id="", pairs=())
