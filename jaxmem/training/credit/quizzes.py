"""Fine-Mem's questions on each chunk: a frozen model writes them, and keeps those it can answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from jaxmem.data.episodes import Question, Turn
from jaxmem.evaluation.metrics import contains, squad_f1
from jaxmem.models.decoder import Decoder
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import AgentSettings, make_agent, seed_key
from jaxmem.rollout.answering import Query
from jaxmem.rollout.extraction import Extraction
from jaxmem.rollout.text_io import TextAgent
from jaxmem.sampling.sampler import GREEDY
from jaxmem.training.groups import PaddingSpec, ask_together


def answered(reply: str, question: Question) -> bool:
    return bool(contains(reply, question)) or squad_f1(reply, question) >= 0.5


class QuizWriter:
    """Generates questions from the texts of a chunk's spans, once for each chunk."""

    def __init__(
        self, settings: AgentSettings, model: Decoder, tokenizer: Tokenizer, most: int
    ) -> None:
        extraction, room = settings.extraction, settings.span_tokens + 8
        blind = Extraction(
            pairs=most,
            tokens=max(extraction.tokens * most // extraction.pairs, extraction.tokens),
            question_tokens=extraction.question_tokens,
            answer_tokens=extraction.answer_tokens,
            batch=4,
        )
        answering = replace(settings.answering, sampler=GREEDY, flow=0.0)
        own = replace(settings, extraction=blind, answering=answering, segment_steps=2)
        agent = make_agent("notes", replace(own, span_tokens=room, context_budget=4 * room))
        agent = replace(agent, evidence=())
        self._reader = TextAgent.create(agent, model, tokenizer, seed_key(0))
        self._room, self._most = PaddingSpec(2 * most, 2 * blind.question_tokens, 2 * room), most
        self._questions = cache(self._write)

    def __call__(self, texts: Sequence[str]) -> list[Question]:
        return self._questions(tuple(texts))

    def _write(self, texts: tuple[str, ...]) -> list[Question]:
        reader, room = self._reader, self._room
        known = reader.read([Turn(text) for text in texts], seed_key(0))
        notes = known.notes[:: -(-len(known.notes) // room.questions) or 1]
        sources = (reader.tokenizer.decode(known.spans[note.span].ids).strip() for note in notes)
        queries = [Query(note.question, text) for note, text in zip(notes, sources, strict=True)]
        if not (queries := [q for q in queries if room.holds(q, reader.tokenizer)]):
            return []
        [asked] = ask_together(reader, [known], [queries], 1, room)
        answers = {note.question: note.answer for note in notes}
        questions = (Question("", query.text, answers[query.text]) for query in queries)
        verified = [
            q for q, reply in zip(questions, asked.texts, strict=True) if answered(reply, q)
        ]
        return list(dict.fromkeys(verified))[: self._most]
