"""The methods of credit on played rollouts, and in whole runs."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import jaxmem
from jaxmem.batching import stack_padded, take
from jaxmem.data.episodes import Episode, Question, Turn
from jaxmem.evaluation.benchmarks import find_benchmark
from jaxmem.memory.rows import Pairs
from jaxmem.rollout.episode import Step, Trajectory
from jaxmem.rollout.extraction import Action
from jaxmem.rollout.grammar import pair_grammar
from jaxmem.sampling.decode import Generation
from jaxmem.sampling.sampler import Sampler
from jaxmem.training.base import BaseModel
from jaxmem.training.credit import traces
from jaxmem.training.credit.assigning import make_assigner
from jaxmem.training.credit.quizzes import QuizWriter
from jaxmem.training.groups import AnswerBatch, PaddingSpec, PlayedEpisode, play, sampling_with
from jaxmem.training.grpo_loss import GrpoConstants, as_rollouts, measure, with_credit
from jaxmem.training.scorer import load_scorer
from jaxmem.training.splits import load_examples
from tests import samples, tiny
from tests.helpers import assert_close

EXPERIMENTS = Path(__file__).parents[2] / "experiments/credit"
KEYS = jax.random.split(jax.random.key(0), 2)


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def configured(*changes):
    usual = [*tiny.SETTINGS, "objective=grpo", "batch=1", "grpo.group=2", "grpo.remat=false"]
    return jaxmem.override(jaxmem.Training(), [*usual, *changes])


def explorer(name, config, model, tokenizer):
    agent = sampling_with(jaxmem.make_agent(name, config), Sampler(1))
    return jaxmem.TextAgent.create(agent, model, tokenizer, KEYS[0])


@pytest.mark.slow
def test_the_flow_loss_has_the_gradient_of_the_papers_objective(model, tokenizer):
    config = configured("credit.methods=['cot_flow']", "grpo.aggregation=sum")
    reader, episode = (
        explorer("none", config, model, tokenizer),
        Episode("e", (), (Question("q", "Who?", "Ada"),)),
    )
    played = list(play(reader, [episode] * 2, KEYS, size=2, room=PaddingSpec(1, 8, 0)))
    assigner = make_assigner(config, find_benchmark("gsm8k"), tokenizer, [episode])
    trajectories, rewards = (
        stack_padded([assigner.with_target(reader, p) for p in played]),
        np.zeros((1, 2)),
    )
    credit, _ = assigner(reader, played, trajectories, [[0], [0]], rewards, 4)
    batch = with_credit(as_rollouts(config.grpo, trajectories, rewards, np.full(2, 4)), credit)

    def ours(model):
        one = partial(measure, reader.agent, config.grpo, {"model": model, "rule": None})
        frozen = GrpoConstants(BaseModel(model, None), reader.params)
        return sum(one(frozen, take(batch, n), None)["loss"] for n in range(2))

    def log_probs(model, one):
        """Of the thought's tokens, and of the answer behind it."""
        prompts, generation = one.trajectory.answers
        before = one.trajectory.prefix.to_lists()[0] + prompts.to_lists()[0]
        thought, gold = generation.tokens.to_lists()[0], tokenizer.encode(" Ada")
        ids = np.array(before + thought + tokenizer.encode("\nThe answer is") + gold)
        each = jax.nn.log_softmax(jaxmem.logits(model, ids[None])[0])[
            np.arange(len(ids) - 1), ids[1:]
        ]
        return each[len(before) - 1 :][: len(thought)], each[-len(gold) :].sum()

    likelihoods = np.array([log_probs(model, one)[1] for one in played], np.float64)
    centred = likelihoods - likelihoods.mean()

    def papers(model):
        total = 0
        for one, a, m in zip(
            played, centred / likelihoods.std(ddof=1), np.maximum(centred, 0), strict=True
        ):
            thought, likelihood = log_probs(model, one)
            total += a * thought.sum() + m * (likelihood + thought @ np.arange(4) / 4)
        return -total

    assert_close(credit.rewards, likelihoods)
    gradient = jax.jit(jax.grad(ours))(model)
    assert optax.tree.norm(gradient) > 0
    assert_close(gradient, jax.jit(jax.grad(papers))(model), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["managed", "hybrid"])
def test_a_trace_names_the_step_behind_each_note_and_each_quiz(name, model, tokenizer):
    changes = ["segment_steps=1", "prompts.extract.reply=Done", "prompts.manage.examples=[]"]
    changes += ["managing.edits=4", "managing.shown=1", "managing.note_tokens=3", "rule=sgd"]
    reader = explorer(name, configured(*changes), model, tokenizer)
    shown = []

    class Everything:
        """A retriever that finds every line, so that each note is cited."""

        def __init__(self, documents):
            self.documents = list(documents)

        def search(self, query, hits):
            shown.append((query, len(self.documents)))
            return self.documents

    roomy = replace(reader.agent.answering, evidence_tokens=256, hits=64)
    reader = replace(
        reader, agent=replace(reader.agent, index=Everything, evidence=("pairs",), answering=roomy)
    )
    turns = tuple(
        Turn(f"{name} keeps {n} bees and a red kayak.") for n, name in enumerate("ABCDEFGH")
    )
    episode, chunks = Episode("e", turns, (Question("q", "Who?", "Ada"),)), []

    def quiz(texts):
        chunks.append("".join(texts))
        return [Question("", "Quiz?", "nothing that it says")]

    [played] = play(reader, [episode], KEYS[:1], size=1, room=PaddingSpec(1, 8, 256), quiz=quiz)
    notes, writes = played.known.notes, len(chunks)
    assert "".join(chunks).split() == " ".join(turn.text for turn in turns).split() and writes > 1
    assert all(turns[note.turn].text in chunks[note.step] for note in notes)
    assert len({note.step for note in notes}) > 1
    if name == "hybrid":  # each quiz saw the notes so far, and no later one
        so_far = [sum(note.step <= step for note in notes) for step in range(writes)]
        assert [count for query, count in shown if query == "Quiz?"] == so_far

    right = [
        [("nothing that it says", quiz[0][1])] if step else quiz
        for step, quiz in enumerate(played.quizzes)
    ]
    trace = traces.memory_trace(played._replace(quizzes=right), [1.0], reader.params, tokenizer)
    assert (
        trace.cited[0, :writes].tolist()
        == np.bincount([n.step for n in notes], minlength=writes).tolist()
    )
    assert trace.chunks[:writes].tolist() == [0] + [1] * (writes - 1)
    assert np.isnan(trace.formats[writes:]).all() and (trace.formats[:writes] <= 1).all()

    newest = replace(episode, questions=(Question("q", "Who?", notes[-1].text),))
    progress = traces.turn_progress(
        played._replace(episode=newest), find_benchmark("episodes"), reader.params
    )
    assert progress[:writes].tolist() == [step == notes[-1].step for step in range(writes)]


def test_a_token_earns_the_scores_of_the_replies_that_its_pair_gave(model, tokenizer):
    grammar = pair_grammar(
        tokenizer, model.config.vocab_size, pairs=4, question_tokens=8, answer_tokens=8
    )
    encode, stop = tokenizer.encode, [tokenizer.end_of_turn]
    pairs = [(" Bo", "Who?"), (" Cy", "What?"), (" Bo", "Where?")]
    each = [encode("-") + encode(a) + encode("|") + encode(q) for a, q in pairs]
    newline = encode("\n")
    tokens = jaxmem.Tokens.of(each[0] + newline + each[1] + newline + each[2] + stop)
    found = Pairs(*grammar.parse(tokens), np.zeros(4))
    action = Action(None, Generation(tokens, None, None))
    steps = take(Step(None, extraction=action, pairs=found), (None, None))
    played = PlayedEpisode(None, Trajectory(steps, None, None), None, ["Bo", "Cy", "Cy", "Al"])
    params = SimpleNamespace(extractor=SimpleNamespace(grammar=grammar))
    [[earned]] = traces.pair_earnings(played, [1.0, 0.5, 0.25, 1.0], params, tokenizer)
    expected = [[x] * len(ids) + [np.nan] for x, ids in zip((0.5, 0.75, 0.5), each, strict=True)]
    np.testing.assert_array_equal(earned[tokens.mask], np.concatenate(expected))


@pytest.mark.slow
def test_a_chunk_question_is_kept_only_if_the_model_answers_it(model, tokenizer, monkeypatch):
    config, asked = configured("prompts.extract.reply=Done"), []
    quiz_writer = QuizWriter(config, model, tokenizer, 5)
    # No articles: the random model might take one for an answer, which scoring reads as empty.
    texts = ["Ada keeps nine bees and one red kayak.", "Bo sold his van.", "Cy is in Oslo now."]

    def reply(reader, known, queries, *_):
        asked.extend(queries[0])
        answers = {note.question: note.answer for note in known[0].notes}
        texts = ["wrong"] + [answers[q.text] for q in queries[0][1:]]
        return [AnswerBatch(None, None, None, texts, [])]

    monkeypatch.setattr("jaxmem.training.credit.quizzes.ask_together", reply)
    kept = quiz_writer(texts)
    assert len(asked) > 1 and len({query.preface for query in asked} & set(texts)) > 1
    assert [q.text for q in kept] == [query.text for query in asked[1:]]
    assert quiz_writer(texts) is kept


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_each_experiment_finds_episodes_that_its_methods_can_use(path, tokenizer, tmp_path):
    config = jaxmem.override(jaxmem.Training(), [], path)
    if config.model != "toy":  # its data is published, and its first lines say to name the file
        with pytest.raises(jaxmem.InputError, match=r"set data\.train"):
            load_examples(config)
        asked = {"question": "How many bees?", "answer": "2"}
        passage = {"title": "Bees", "context": "Ada keeps 2 bees.", "questions": [asked]}
        record = {"gsm8k": asked | {"answer": "#### 2"}, "squad": passage}[config.data.benchmark]
        data = samples.write_lines(tmp_path / "data.jsonl", [record])
        config = jaxmem.override(config, [f"data.train={data}", "squad.split=all"])
    examples = load_examples(config)["train"]
    if config.objective == "ranker":
        assert all(len(example["replies"]) > 1 for example in examples)
    else:
        assert all(episode.questions for episode in examples)
        without_ranker = jaxmem.override(config, ["credit.rlrr.ranker=''"])
        make_assigner(without_ranker, find_benchmark(config.data.benchmark), tokenizer, examples)
    assert examples


def doubled(group, credit):
    return credit._replace(advantages=2 * credit.advantages)


@pytest.mark.slow
def test_a_trained_ranker_orders_rollouts_among_other_methods(tmp_path):
    ranker = jaxmem.override(jaxmem.Training(), ["steps=20"], EXPERIMENTS / "ranker.toml")
    jaxmem.train(ranker, tmp_path / "ranker")
    path = tmp_path / "ranker/scorer.safetensors"
    replies = [("Colour?", word) for word in ("gate", "blue", "stone")]
    scorer = load_scorer(path, "ranker")
    assert scorer(replies).argmax() == 1
    assert_close(scorer(replies[::-1])[::-1], scorer(replies))
    with pytest.raises(jaxmem.InputError, match="is a ranker, and not a rubric"):
        load_scorer(path, "rubric")

    changes = [f"credit.methods=['rlrr', 'fine_mem', 'shear', '{__name__}:doubled']"]
    changes += [f"credit.rlrr.ranker={path}", "grpo.agent=managed", "data.held_out=''"]
    changes += ["managing.edits=2", "managing.note_tokens=2", "prompts.manage.examples=[]"]
    changes += ["managing.notes=8", "managing.shown=2", "prompts.manage.system=", "micro_batch=1"]
    changes += ["batch=1", "grpo.group=4", "episode_batch=1", "answering.evidence_tokens=16"]
    changes += ["prompts.read.examples=[]", "prompts.read.system="]
    config = jaxmem.override(jaxmem.Training(), changes, EXPERIMENTS / "shear.toml")
    jaxmem.train(config, tmp_path / "run", steps=2)
    for line in lines(tmp_path / "run/metrics.jsonl"):
        assert line["gradient_norm"] > 0 and not line["clipped"] and line["invalid_edits"] > 0


def test_search_gives_each_query_the_evidence_that_it_is_first_to_find(tmp_path):
    data = samples.write_lines(tmp_path / "search.jsonl", list(map(samples.hotpot, (10, 11))))
    search = find_benchmark("search")
    settings = jaxmem.override(jaxmem.Settings(), ["search.objectives=2", "search.hits=1"])
    [episode] = search.episodes(search.request(data, settings, 0, None))
    assert episode.task.progress(0, ["mill", "10", "10", "11"]) == [0, 0.5, 0, 0.5]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["credit.methods=['sheer']"], "Did you mean 'shear'"),
        (["credit.methods=['ctc', 'rlrr']"], "both ctc and rlrr"),
        (["credit.methods=['ctc', 'fine_mem']"], "both ctc and fine_mem"),
        (["credit.methods=['latent', 'shear']"], "needs a verifier"),
        (["credit.methods=['ctc']", "objective=sft"], "is for grpo"),
        (["credit.methods=['fine_mem']"], "takes notes"),
        (["credit.methods=['ctc']"], "needs progress"),
        (["credit.methods=['rlrr']", "credit.rlrr.ranker=none"], "not the scorer.safetensors"),
        (["credit.methods=['latent']", "data.train=''", "data.benchmark=eibench"], "has none"),
        (["credit.shear.stride=101"], "at most the span"),
    ],
)
def test_a_mistake_is_named_before_any_work(checkpoint, tmp_path, changes, cause):
    data = samples.write_lines(tmp_path / "episodes.jsonl", [samples.own()])
    usual = f"model={checkpoint}", f"data.train={data}", "learn.model=1e-3", "grpo.agent=window"
    with pytest.raises(jaxmem.InputError, match=cause):
        jaxmem.train(configured(*usual, *changes), tmp_path / "run")
