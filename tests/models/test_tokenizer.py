import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import jaxmem
from jaxmem.models.chat_template import render_chat
from jaxmem.models.template import Prompt, compile_prompt
from jaxmem.rollout import prompts
from jaxmem.tokens import Tokens, join
from tests import tiny

HELLO = [{"role": "user", "content": "<b>é</b>"}]


@given(st.lists(st.sampled_from([*tiny.SPECIAL, "<think>", "{{ 1 }}"]) | st.text(max_size=5)))
def test_text_that_spells_a_special_token_stays_text(tokenizer, parts):
    text = "".join(parts)
    ids = tokenizer.encode(text)
    assert not set(ids) & set(tokenizer.markup.get_added_tokens_decoder())
    assert tokenizer.decode(ids) == text


def test_half_an_emoji_is_not_fatal(tokenizer):
    assert tokenizer.decode(tokenizer.encode("a\ud83db")) == "a\ufffdb"


def test_stop_tokens_come_from_every_file(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    with pytest.raises(jaxmem.InputError, match="no chat template"):
        jaxmem.load_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    tokenizer = jaxmem.load_tokenizer(folder)
    assert (tokenizer.stop_tokens, tokenizer.end_of_turn) == ((0, 1, 2), 2)


def test_sentencepiece_adds_no_space_to_a_piece(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(
        ["a cat sat?"] * 9, special_tokens=tiny.SPECIAL, show_progress=False
    )
    trained.save(str(folder / "tokenizer.json"))
    tokenizer = jaxmem.load_tokenizer(folder)
    ids = tokenizer.encode(" a cat") + tokenizer.encode("?")
    assert "".join(tokenizer.spellings[token] for token in ids) == " a cat?"


def test_templates_get_what_transformers_gives_them(tokenizer):
    template = (
        "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}{{ eos_token }}"
        "{% for i in [1, 2] %}{{ i }}{% break %}{% endfor %}{{ strftime_now('%%') }}"
        "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
    )
    rendered = replace(tokenizer, chat_template=template).chat(HELLO)
    assert rendered == '"<b>é</b>"<|im_end|>1%<think></think>'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_failing_template_gives_its_cause(template, cause):
    with pytest.raises(jaxmem.InputError, match=cause):
        render_chat(template, HELLO)


def filled(template, tokenizer, **texts):
    values = {slot: Tokens.of(template.encode(tokenizer, slot, t)) for slot, t in texts.items()}
    return join(template.head, template.fill(**values)).to_lists()[0]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (
            Prompt("Hi.", (("a", "b"),), "{question}", "{question}"),
            "<|im_start|>system\nHi.<|im_end|>\n<|im_start|>user\na<|im_end|>\n"
            "<|im_start|>assistant\nb<|im_end|>\n<|im_start|>user\nWhat is {x}?<|im_end|>\n"
            "<|im_start|>assistant\nWhat is {x}?",
        ),
        (
            Prompt("Hi.", (("Q: a\nA:", " b"),), "Q: {question}\nA:", chat=False),
            "Hi.\n\nQ: a\nA: b\n\nQ: What is {x}?\nA:",
        ),
    ],
)
def test_a_filled_template_has_the_tokens_of_the_whole_text(tokenizer, prompt, expected):
    template = compile_prompt(prompt, tokenizer, ["question"])
    assert filled(template, tokenizer, question="What is {x}?") == tokenizer.encode_markup(expected)


@pytest.mark.parametrize(
    ("user", "cause"),
    [("{questoin}", "question"), ("hello", "needs the slot"), ("{question} {question}", "space")],
)
def test_a_wrong_prompt_is_refused(tokenizer, user, cause):
    with pytest.raises(jaxmem.InputError, match=cause):
        compile_prompt(Prompt("", (), user), tokenizer, ["question"])


@pytest.mark.real_model
def test_the_real_chat_template_gives_the_ids_of_transformers(real_model):
    tokenizer = jaxmem.load_tokenizer(real_model)  # every size has the same one
    chat = json.loads((Path(__file__).parents[1] / "references/smollm2-135m/chat.json").read_text())
    assert tokenizer.encode_markup(tokenizer.chat(chat["messages"])) == chat["ids"]

    template = compile_prompt(prompts.ANSWER, tokenizer, ["notes", "question"])
    ids = filled(template, tokenizer, question="Where does Keiko live?")
    assert ids == tokenizer.encode_markup(tokenizer.markup.decode(ids, skip_special_tokens=False))
