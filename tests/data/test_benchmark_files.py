import json

import pytest
from pyarrow import Table, parquet

import jaxmem
from jaxmem import Turn
from jaxmem.data.clbench import read_clbench
from jaxmem.data.examples import read_conversations
from jaxmem.data.longmemeval import LongMemEval, read_longmemeval
from jaxmem.data.own_episodes import read_own_episodes
from jaxmem.data.search import Search, read_search
from tests import samples
from tests.samples import write_lines


def test_a_history_is_sorted_by_time_and_keeps_evidence_from_after_its_question(tmp_path):
    records = [
        samples.longmemeval(),
        samples.longmemeval("q1_abs"),
        samples.longmemeval("q2", pet="newt"),
    ]
    path = write_lines(tmp_path / "s.json", records)
    first, twin, other = read_longmemeval(path, LongMemEval())
    assert first.turns == (
        Turn("It is raining.", "User", "30 May 2023"),
        Turn("<|endoftext|>", "Assistant", "30 May 2023"),
        Turn("", "User", "30 May 2023"),
        Turn("I adopted a ferret.", "User", "2 July 2023"),
    )
    [question] = first.questions
    assert (question.evidence, question.preface) == (first.turns[3:], "Today is 1 June 2023.")
    assert (question.groups, twin.questions[0].groups) == ((), ("abstention",))
    assert first.unrelated == twin.unrelated == other.turns  # a twin would give the answer away


def test_a_history_can_be_read_as_a_stored_memory_reads_a_chat(tmp_path):
    record = samples.longmemeval()
    record["haystack_sessions"][0] = [
        {"role": "user", "content": "I adopted a ferret. What do they eat?", "has_answer": True},
        {"role": "assistant", "content": "They eat meat."},
    ]
    path = write_lines(tmp_path / "s.json", [record])
    [episode] = read_longmemeval(path, LongMemEval(reads="statements"))
    assert [(turn.text, turn.stated) for turn in episode.turns[-2:]] == [
        ("I adopted a ferret. What do they eat?", "I adopted a ferret."),
        ("They eat meat.", ""),
    ]
    assert episode.questions[0].evidence == episode.turns[-2:-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"haystack_dates": ["2023/05/30"]}, "each session needs one date"),
        ({"question_date": "2023/13/45"}, "is not a date"),
        ({"question_type": "new"}, "question_type must be"),
        ({"haystack_sessions": [[], 7, []]}, "haystack_sessions[1]"),
    ],
)
def test_a_broken_history_is_named(tmp_path, change, cause):
    records = [samples.longmemeval(), samples.longmemeval("q2") | change]
    _, broken = read_longmemeval(write_lines(tmp_path / "s.json", records), LongMemEval())
    assert "line 2" in broken.error and cause in broken.error


def test_both_hotpot_layouts_give_the_same_tasks(tmp_path):
    def columns(record):
        (titles, sentences), (named, ids) = (
            zip(*record[key], strict=True) for key in ("context", "supporting_facts")
        )
        return record | {
            "context": {"title": titles, "sentences": sentences},
            "supporting_facts": {"title": named, "sent_id": ids},
        }

    records, settings = [samples.hotpot(n) for n in range(5)], Search(objectives=2, turns=3, hits=1)
    ours, hubs = (
        read_search(write_lines(tmp_path / "h.json", rs), settings)
        for rs in (records, map(columns, records))
    )
    assert [e.questions for e in ours] == [e.questions for e in hubs] and len(ours) == 2
    parquet.write_table(
        Table.from_pylist(list(map(columns, records))), path := tmp_path / settings.source.name
    )
    assert [e.questions for e in read_search(path, settings)] == [e.questions for e in ours]
    path = path.rename(path.with_suffix(".PARQUET"))
    assert [e.questions for e in read_search(path, settings)] == [e.questions for e in ours]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(jaxmem.InputError, match="cannot be read as Parquet"):
        read_search(path, settings)
    [question], task = ours[1].questions, ours[1].task
    assert (question.id, question.answer) == ("2x:1", "LABEL, 2; LABEL, 3")
    assert task.cues == ("Who built tower 2?", "Who built tower 2?", "Who built tower 3?")
    assert task.tool(1, ["mill", "tower 3"]) == [Turn("It is tall. Ada built it.", "Tower 3")]
    assert [turn.speaker for turn in question.evidence] == ["Tower 2", "Tower 3"]


def test_clbench_keeps_repeated_tasks_apart_and_both_ends_of_a_long_request(tmp_path):
    long = samples.clbench(system="Other.")
    long["messages"][1]["content"] = "Plan a lesson. " + "Fossils are old. " * 500 + "Be brief."
    first, second = read_clbench(write_lines(tmp_path / "c.jsonl", [samples.clbench(), long]))
    assert (first.id, second.id, first.questions[0].preface) == ("t", "t#2", "Speak as a referee.")
    asked = second.questions[0].text
    assert asked.startswith("Plan a lesson.") and asked.endswith("Be brief.") and len(asked) < 1300
    assert second.turns[1].text == long["messages"][1]["content"]


def test_clbench_is_neither_learned_nor_trained_on_without_permission(tmp_path):
    record = samples.clbench()
    record["messages"].append({"role": "assistant", "content": "Six."})
    path = write_lines(tmp_path / "c.jsonl", [record])
    for read in (jaxmem.read_file, read_conversations):
        with pytest.raises(jaxmem.InputError, match="licence"):
            read(path)
    assert len(read_conversations(path, may_use_clbench=True)) == 1


def test_a_users_own_episodes(tmp_path):
    broken = samples.own("f")
    broken["questions"][0]["evidence"] = [2]
    episode, other = read_own_episodes(write_lines(tmp_path / "e.jsonl", [samples.own(), broken]))
    assert episode.turns == (Turn("I live in Lima.", "Ada", "8 May"), Turn("Bees hum."))
    first, second = episode.questions
    assert (first.id, first.aliases, first.evidence) == ("e:0", ("LABEL",), episode.turns[:1])
    assert second.groups == ("LABEL nature",) and "from 0 to 1" in other.error
    with pytest.raises(jaxmem.InputError, match="line 1: 'turns' is missing"):
        read_own_episodes(write_lines(tmp_path / "e.jsonl", [{"messages": []}]))


def test_the_real_files_are_read_whole(public_data):
    sample = public_data / "longmemeval/longmemeval_oracle_sample.json"
    oracle = read_longmemeval(sample, LongMemEval())
    path = public_data / "longmemeval/longmemeval_s_sample.json"
    counts = [sum(map(len, r["haystack_sessions"])) for r in json.loads(path.read_text("utf-8"))]
    whole = read_longmemeval(path, LongMemEval())
    assert sorted(len(episode.turns) for episode in whole) == sorted(counts)
    assert len({episode.questions[0].category for episode in oracle[:6]}) == 6
    assert (len(oracle), sum(bool(e.questions[0].groups) for e in oracle)) == (62, 8)
    for name, tasks in (("distractor_200.jsonl", 50), ("hub_layout_10.json", 2)):
        found = read_search(public_data / f"hotpotqa/hotpot_dev_{name}", Search())
        assert [e.questions[0].answer.count(";") for e in found] == [3] * tasks
    found = read_clbench(public_data / "clbench/clbench_sample.jsonl")
    assert [len(e.questions[0].rubrics) for e in found] == [14, 10, 29, 6]
