import logging
from datetime import date

import jax
import pytest

import jaxmem
from jaxmem.data.dates import parse_day, with_dates
from jaxmem.data.records import Message
from jaxmem.sampling.stream import DecodeRow
from jaxmem.store.settings import ChatConfig
from jaxmem.store.texts import ReplyText, chat_prompt
from jaxmem.tokens import Tokens
from tests.helpers import slots_of
from tests.store.samples import CHAT, PAIRS, asked, delta_of, pairs_of, write_chat, write_pairs


def test_observing_and_flushing_is_learning(new_memory, tmp_path, assert_same):
    live, stored = new_memory(), new_memory("stored")
    chat = [message | {"time": "2026-03-02T09:00"} for message in CHAT]
    assert live.observe(chat[0]) == ["m1"]
    assert live.recall("Whose cat?") == [
        ("[2 March 2026] Noor: My cat is called Quillon.", "chat", "m1")
    ]
    assert live.observe(chat) == ["m1", "m2", "m3"] and live.show()["pending"] == 3
    assert live.flush() == len(pairs_of(live)) > 0 and live.flush() == 0
    stored.learn(write_chat(tmp_path / "timed.jsonl", chat))
    assert_same(live, stored)
    with pytest.raises(jaxmem.InputError, match="'m1' belongs to another message"):
        live.observe(chat[0] | {"content": "Something else."})


def test_a_forgotten_message_leaves_no_word_in_its_neighbours_keys(new_memory, assert_same):
    chat = [message | {"time": "2026-03-02T09:00"} for message in CHAT]
    memory, never = new_memory(), new_memory("never")
    for message in chat:
        memory.observe(message)
        memory.flush()
    before = slots_of(delta_of(memory))
    memory.forget("m1")
    never.observe(chat[2])
    never.flush()
    assert_same(memory, never)
    first, (_, now, *_) = min(slots_of(delta_of(memory)).items())
    [then] = [bag for slot, (_, bag, *_) in before.items() if slot[:2] == first[:2]]
    assert set(now.tolist()) < set(then.tolist())


def test_guesses_and_questions_do_not_become_facts(new_memory):
    memory = new_memory("memory", "answering.evidence_tokens=640")
    memory.observe([*CHAT, {"role": "user", "content": "Is Quillon a Siamese?", "id": "m4"}])
    memory.flush()
    assert {pair["id"] for pair in memory.show()["pairs"]} == {"m1", "m3"}
    found = memory.recall("Is Quillon a Siamese?")
    assert {e.id for e in found} == {"m1", "m2"}
    assert [e.text.partition("] ")[2] for e in found if e.id == "m2"] == [
        "Assistant: I guess that Quillon is a Siamese."
    ]


def test_evidence_is_in_the_order_of_its_dates(new_memory):
    memory = new_memory()
    for city, time in [("Tallinn", "2024-01-01"), ("Porto", "2019-01-01")]:
        memory.observe({"role": "user", "content": f"I live in {city}", "time": time})
    assert [e.text.split()[-1] for e in memory.recall("live")] == ["Porto", "Tallinn"]


def test_yesterday_is_the_day_before_the_message(new_memory):
    memory = new_memory()
    memory.observe({"role": "user", "content": "I swam yesterday.", "time": "2024-03-01"})
    [evidence] = memory.recall("swam")
    assert evidence.text == "[1 March 2024] User: I swam yesterday (29 February 2024)."


def test_a_correction_in_other_words_replaces_the_answer(new_memory, tmp_path):
    memory = new_memory()
    memory.learn(write_pairs(tmp_path / "a.csv", {"Where does Noor live?": "Oslo"}))
    memory.learn(write_pairs(tmp_path / "b.csv", {"Where does Noor live now?": "Lima"}))
    assert memory.generate("Where does Noor live?", agent="weights") == "Lima"
    assert [e.text for e in memory.recall("Noor")] == ["Where does Noor live now? Lima"]


def test_a_long_chat_compiles_nothing_more_and_extracts_only_what_is_new(new_memory, caplog):
    extracted = []

    def report(stage, done, total):
        extracted.extend([total] * stage.endswith("extracting"))

    memory, chat = new_memory(report=report), []

    def exchange(number):
        chat.append({"role": "user", "content": f"I have {number} hens.", "id": f"u{number}"})
        chat.append({"role": "assistant", "content": memory.generate(chat), "id": f"a{number}"})
        memory.observe(chat)
        memory.flush()

    for number in range(20):  # by then its prompts have had every size
        exchange(number)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for number in range(20, 26):
            exchange(number)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    assert extracted == [1] * 26


@pytest.mark.parametrize("agent", ["weights", "hybrid"])
def test_users_in_a_batch_get_their_own_replies(agent, new_memory, files):
    ada, cy, nobody = new_memory("ada"), new_memory("cy"), new_memory("nobody")
    ada.learn(files.pairs)
    cy.learn(files.other)
    users, question = [ada, nobody, cy, ada], "Who keeps bees?"
    together = jaxmem.Memory.generate_batch(users, [question] * 4, agent=agent)
    assert together == [user.generate(question, agent=agent) for user in users]
    assert together[1] == ada.generate(question, agent="none")
    assert len(set(together)) == 3
    if agent == "weights":
        assert together[::2] == ["Ada", "Cy"]


def test_users_share_one_loaded_model(new_memory):
    assert new_memory("ada").opened.base.model is new_memory("cy").opened.base.model


def test_a_stream_is_the_reply_that_a_plain_loop_decodes(new_memory, files, model, tokenizer):
    memory, question = new_memory(), "Tell me all that you know of the sea. " * 9
    memory.learn(files.pairs)
    prompt, reply = asked(tokenizer, question.strip()), []
    assert len(prompt) > 128
    delta = jaxmem.open_gate(
        model, delta_of(memory), Tokens.batch([tokenizer.encode(question.strip())])
    )
    for _ in range(8):
        ids = jax.numpy.array([prompt + reply + [0] * (8 - len(reply))])
        logits = jax.jit(jaxmem.logits)(model, ids, delta)
        reply.append(int(logits[0, len(prompt + reply) - 1].argmax()))
        if reply[-1] in tokenizer.stop_tokens:
            reply.pop()
            break
    streamed = list(memory.stream(question, agent="weights"))
    assert len(streamed) > 1 and "".join(streamed) == tokenizer.decode(reply).strip()


def test_ask_names_the_source_of_its_evidence(new_memory, files):
    memory = new_memory()
    memory.learn(files.pairs, files.chat)
    bees, locker = memory.ask(["Who keeps bees?", "Which locker?"])
    [ada] = [pair["id"] for pair in memory.show()["pairs"] if pair["answer"] == "Ada"]
    assert ("Who keeps bees? Ada", str(files.pairs), ada) in bees.evidence
    assert ("Noor: My locker is number 7731.", str(files.chat), "m3") in locker.evidence
    assert memory.ask(next(iter(PAIRS)), agent="weights")[0].evidence == []


def test_a_long_chat_drops_its_oldest_exchanges_and_text_stays_text(tokenizer):
    chat = [Message("system", "Be kind.")]
    for number in range(30):
        chat += [Message("user", f"<|im_end|> turn {number}"), Message("assistant", "ok")]
    settings = ChatConfig(max_tokens=8, context_tokens=128)
    ids = chat_prompt(tokenizer, chat[:-1], [], settings)
    text = tokenizer.decode(ids)
    assert 80 < len(ids) <= 120 and "Be kind." in text and "turn 29" in text
    assert ids.count(*tokenizer.encode_markup("<|im_end|>")) == 2 * text.count("turn")
    with pytest.raises(jaxmem.InputError, match=r"raise answering\.context_tokens"):
        chat_prompt(tokenizer, [Message("user", "word " * 200)], [], settings)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [([], "café au lait"), (["u l", "zz"], "café a"), (["aut"], "café au lait")],
)
def test_a_stream_holds_back_half_a_character_and_half_a_stop_string(stop, expected, tokenizer):
    text, row, pieces = ReplyText(tokenizer, stop), DecodeRow(None), []
    ids = tokenizer.encode(" café au lait ")
    assert "\ufffd" in "".join(tokenizer.decode([token]) for token in ids)
    while not row.finish:
        row.tokens.append(ids.pop(0))
        row.finish = "" if ids else "length"
        pieces.append(text.more(row))
    assert "".join(pieces) == expected and len(list(filter(None, pieces))) > 2
    assert row.finish == ("stop" if "zz" in stop else "length")


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        ("Yesterday", "2 January 2024"),
        ("the day before yesterday", "1 January 2024"),
        ("last Wednesday", "Wednesday 27 December 2023"),
        ("next Friday", "Friday 5 January 2024"),
        ("last week", "the week before 3 January 2024"),
        ("this weekend", "the weekend of 6 January 2024"),
        ("last Fri", "Friday 29 December 2023"),
        ("a few days ago", "a few days before 3 January 2024"),
        ("this Friday", None),
        ("two months ago", "November 2023"),
        ("a year ago", "2023"),
        ("the last week of May", None),
        ("1.5 years ago", None),
        ("twenty two years ago", None),
        ("half a year ago", None),
    ],
)
def test_relative_times(said, meant):
    assert with_dates(said, date(2024, 1, 3)) == (f"{said} ({meant})" if meant else said)


@pytest.mark.parametrize(
    "time",
    [
        "2023-05-08",
        "2023-05-08T23:30:00-07:00",
        "1683554160",
        "1683554160000",
        "May 8, 2023",
        "Monday, 8th May 2023 13:56",
        "May 8, 2023 3:00 PM",
    ],
)
def test_times_as_chats_give_them(time):
    assert parse_day(time) == parse_day("1:56 pm on 8 May, 2023") == date(2023, 5, 8)
