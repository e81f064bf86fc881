import re

import pytest

from jaxmem.data.records import Document
from jaxmem.data.statements import asks_for_own_fact, statements
from jaxmem.data.topics import topic
from jaxmem.data.user_files import read_file
from jaxmem.rollout.notes import current_notes
from jaxmem.store.entries import entries_of, notes_of
from jaxmem.store.log import Entry, LogRow
from jaxmem.store.settings import MemorySettings
from jaxmem.store.spans import spans_of
from jaxmem.store.weights import planned_writes


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("Where does Noor live?", "where does noor  live now", True),
        ("What is Noor's address?", "What is Noor's new address?", True),
        ("Where is the office?", "Where is the new office?", False),
        ("What is the limit?", "What is the current limit?", False),
        ("What draws 1 mW?", "What draws 1 MW?", False),
        ("What is 1 1/2?", "What is 11/2?", False),
    ],
)
def test_which_questions_correct_each_other(one, other, same):
    assert (topic(one) == topic(other)) == same


@pytest.mark.parametrize(
    ("said", "told"),
    [
        ("I swim. Do you? I row too.", "I swim. I row too."),
        ("I am allergic to nuts, so what can I cook?", "I am allergic to nuts."),
        ("Can you remember that my visa ends in May?", "my visa ends in May."),
        ("Did I mention I keep bees?", "I keep bees."),
        ("Now that we live in Lima, which bus goes north?", "we live in Lima."),
        ("What can I cook, given that I am vegan?", "I am vegan."),
        ("Can you remember where I parked? Do you remember my PIN?", ""),
        ("Hi, I'm vegan, what can I cook?", "I'm vegan."),
        ("My son is coeliac so what can I bake?", "My son is coeliac."),
        ("Lio's visa expires in May, should I renew it?", "Lio's visa expires in May."),
        ("For two days in Paris, what should I see?", ""),
        ("where do i live", ""),
        ("what is great is that we won", "what is great is that we won"),
        ("what a day, we won", "what a day, we won"),
        ("我住在哪里？", ""),
        ("If I moved to Lima, what would I pay?", ""),
    ],
)
def test_what_a_message_states(said, told):
    assert statements(said) == told


def test_which_questions_ask_for_a_fact_about_the_user():
    own = ["What is my code?", "hi, where's my van", "Where do I live?", "What colour is our door?"]
    others = [
        "What should I cook?",
        "What is my best move?",
        "What is a code?",
        "Where do I find it?",
        "What is my code? Write a poem of it.",
    ]
    assert list(filter(asks_for_own_fact, own + others)) == own


def test_a_long_heading_is_kept_whole_and_extraction_reads_its_ends(tokenizer):
    long = "Head of procurement for the Baltic region since 2021"
    [entry] = entries_of([Document(f"# Noor\n## {long}\n### Diet\nNo nuts.")])
    assert entry.name == f"Noor > {long} > Diet"
    [span] = spans_of(entry, tokenizer, MemorySettings())
    assert re.fullmatch(r"Noor > .*> Diet: No nuts.\n", tokenizer.decode(span.ids))


def test_an_old_answer_that_is_learned_late_corrects_nothing():
    said = [("2024-01-01", "Tallinn"), ("2019-01-01", "Porto"), ("2025-01-01", "Lima")]
    three = [
        LogRow(n, a, n, Entry(time=t, pairs=(("Where?", a),))) for n, (t, a) in enumerate(said)
    ]
    two = three[:2]
    assert [note.answer for log in (two, three) for note in current_notes(notes_of(log))] == [
        "Tallinn",
        "Lima",
    ]
    assert planned_writes(three) == [[("Where?", "Tallinn")], [("Where?", "Lima")]]


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("10/02/2026", "01/06/2021"),
        ("01/03/2026", "13/02/2026"),
        ("3/1/2026 9:00", "2/13/2026 9:00"),
        ("46063", "44348"),
    ],
)
def test_the_later_row_wins_however_a_spreadsheet_wrote_its_dates(later, earlier, tmp_path):
    rows = f"date,q,a\n{later},Where?,Lima\n{earlier},Where?,Porto"
    (tmp_path / "a.csv").write_text(rows)
    log = [LogRow(0, "a", 1, entry) for entry in entries_of(read_file(tmp_path / "a.csv"))]
    assert planned_writes(log) == [[("Where?", "Lima")]]
