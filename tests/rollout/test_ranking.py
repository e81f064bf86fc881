import jax
import numpy as np

import jaxmem
from jaxmem import Turn
from jaxmem.memory.bank import open_gate
from jaxmem.rollout.evidence import EvidenceIndex
from jaxmem.rollout.notes import Note
from jaxmem.rollout.relevance import as_gate_input, gate_scores


def finder(name, tokenizer, turns, notes=(), hits=5):
    settings = jaxmem.override(jaxmem.Settings(), [f"answering.hits={hits}"])
    return EvidenceIndex(jaxmem.make_agent(name, settings), tokenizer, turns, notes).find


def test_a_reply_is_found_by_its_question_but_not_by_any_line_before_it(tokenizer):
    turns = [Turn("Which boat?", "Ada"), Turn("A red one.", "Bo")]
    turns += [Turn("I sold a boat.", "Ada"), Turn("It rained.", "Bo")]
    found = finder("retrieval", tokenizer, turns)("boat")
    assert found == ["Ada: Which boat?\n", "Bo: A red one.\n", "Ada: I sold a boat.\n"]


def test_the_named_speaker_comes_before_a_line_that_only_names_them(tokenizer):
    turns = [Turn("I keep bees on a roof in town.", "Ada"), Turn("Ada, I keep bees.", "Bo")]
    [line] = finder("retrieval", tokenizer, turns, hits=1)("Where does Ada keep bees?")
    assert line.startswith("Ada: ")


def test_delta_finds_a_turn_with_no_shared_word_and_its_pair_stands_beside_it(tokenizer):
    turns = [Turn("Nine hives now."), Turn("It rained."), Turn("A red kayak.")]
    notes = [Note("How many hives?", "Nine", 0, "", 0), Note("What colour?", "red", 2, "", 2)]
    find = finder("hybrid", tokenizer, turns, notes)
    assert find("Count my colonies.") == []
    assert find("Count my colonies.", np.array([1.2, 0.3])) == [
        "Nine hives now.\n",
        "How many hives? Nine\n",
    ]


def test_a_later_answer_leaves_the_earlier_turn_in_the_evidence(tokenizer):
    turns = [Turn("My pet is Miso.", time="2 May 2024"), Turn("Pet two: Rex.", time="1 June 2024")]
    notes = [Note("Which pet?", x, n, turns[n].time, n) for n, x in enumerate(["Miso", "Rex"])]
    assert finder("text", tokenizer, turns, notes)("Which pet?") == [
        "[2 May 2024] My pet is Miso.\n",
        "[1 June 2024] Pet two: Rex.\n",
        "[1 June 2024] Which pet? Rex\n",
    ]


def test_each_note_gets_the_score_of_its_own_slot(model, tokenizer, settings):
    key, pairs = jax.random.key(0), [("Who keeps bees?", "Ada"), ("Where is a kayak?", "Lima")]
    agent = jaxmem.TextAgent.create(jaxmem.make_agent("weights", settings), model, tokenizer, key)
    bank = agent.read([Turn(q, pair=(q, a)) for q, a in pairs], key).state.memory.fast_weights
    notes = [Note(q, a, 0, "") for q, a in [*pairs[::-1], ("Never written?", "No")]]
    asked = [question for question, _ in pairs]
    scores = gate_scores(model, tokenizer, bank, notes, asked)
    assert scores.argmax(1).tolist() == [1, 0] and not scores[:, 2].any()
    opened = open_gate(model, bank, as_gate_input(tokenizer, asked, 2))
    np.testing.assert_allclose(scores.max(1), opened.nearest / bank.threshold, rtol=1e-5)


def test_a_related_word_is_found_and_counts_for_less_than_the_word_itself(tokenizer):
    turns = [Turn("Kids swim."), Turn("Children row."), Turn("Ortho rang."), Turn("Taxes rose.")]
    assert finder("retrieval", tokenizer, turns)("kids") == ["Kids swim.\n", "Children row.\n"]
    assert finder("retrieval", tokenizer, turns, hits=1)("kids") == ["Kids swim.\n"]
    assert finder("retrieval", tokenizer, turns)("orthodontist") == ["Ortho rang.\n"]


def test_a_correction_with_no_word_of_the_question_is_found_by_the_line_that_it_corrects(tokenizer):
    said = ["Foxglove is dear.", "The venue is Foxglove.", "Taxes rose.", "Foxglove shut, so Byre."]
    found = finder("retrieval", tokenizer, list(map(Turn, said)))("Which venue?")
    assert found == [f"{said[1]}\n", f"{said[3]}\n"]


def test_an_amendment_and_an_assistants_reply_are_found_by_the_line_that_they_follow(tokenizer):
    said = ["My flight is on 3 May.", "Noted.", "Sorry, I meant the 5th.", "Fine.", "Taxes rose."]
    turns = [
        Turn(text, "Assistant", stated="") if n % 2 else Turn(text, "User", stated=text)
        for n, text in enumerate(said)
    ]
    found = finder("retrieval", tokenizer, turns)("flight")
    assert [line.partition(": ")[2].strip() for line in found] == said[:3]


def test_rows_that_differ_in_their_date_alone_leave_room_for_others(tokenizer):
    turns = [Turn(f"Date: 2025-01-{day}; Wil: tea") for day in range(10, 30)]
    turns.insert(0, Turn("Wil must not drink his tea within an hour of taking iron tablets."))
    assert "iron" in finder("retrieval", tokenizer, turns)("Wil tea")[0]
