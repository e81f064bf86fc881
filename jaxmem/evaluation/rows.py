"""Builds unlabelled inputs and scores predictions."""

from collections.abc import Sequence

from jaxmem.data.episodes import Episode, Question
from jaxmem.evaluation.agent_specs import AgentSpec
from jaxmem.evaluation.benchmarks import Benchmark
from jaxmem.evaluation.episode_runner import EpisodeInputs, Outcome
from jaxmem.evaluation.scoring import Row, scored_row, share_held
from jaxmem.rollout.answering import Query
from jaxmem.rollout.notes import Note

_SHOWN_PAIRS = 12


def inputs_for(spec: AgentSpec, episode: Episode) -> EpisodeInputs:
    oracle = "gold" in spec.agent.evidence and not spec.control

    def queries(question: Question) -> list[Query]:
        parts = question.parts or [question]
        return [Query(part.text, part.preface, part.evidence if oracle else ()) for part in parts]

    source = episode.unrelated if spec.control else episode.task or episode.turns
    asked = [(question.text, queries(question)) for question in episode.questions]
    return EpisodeInputs(spec.text_id(episode), source, asked)


def joined_reply(question: Question, texts: Sequence[str]) -> str:
    """Joins the replies to a question's parts with semicolons."""
    return "; ".join(text.replace(";", ",") if question.parts else text for text in texts)


def marked_row(benchmark: Benchmark, spec: AgentSpec, question: Question, outcome: Outcome) -> Row:
    answers = outcome.answers
    reply = joined_reply(question, [answer.text for answer in answers])
    row = scored_row(benchmark, question, spec.label, reply) | {
        "prompt_tokens": sum(answer.prompt_tokens for answer in answers) / len(answers),
        "evidence": list(dict.fromkeys(line for answer in answers for line in answer.evidence)),
    }
    if shut := [answer.gate_shut for answer in answers if answer.gate_shut is not None]:
        row["gate_shut"] = sum(shut) / len(shut)
    if verdicts := [answer.known for answer in answers if answer.known is not None]:
        row["declined"] = 1 - sum(verdicts) / len(verdicts)
    if spec.agent.evidence and question.evidence:
        found = {turn for answer in answers for turn in answer.sources}
        row["evidence_recall"] = len(found & {*question.evidence}) / len({*question.evidence})
    if spec.agent.reading.takes_notes:
        drawn = [note for note in outcome.notes if outcome.turns[note.turn] in question.evidence]
        holding = [n for n in outcome.notes if share_held(benchmark, _lines([n]), question)]
        row["extracted"] = _lines(list(dict.fromkeys(drawn + holding))[:_SHOWN_PAIRS])
        if question.answer:
            row["covered"] = share_held(benchmark, _lines(holding), question)
    return row | {
        k: v for k, v in (("actions", outcome.actions), ("summary", outcome.summary)) if v
    }


def _lines(notes: Sequence[Note]) -> list[str]:
    return [note.text for note in notes]
