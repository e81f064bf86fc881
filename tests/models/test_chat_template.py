from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from jaxmem.models.template import encode_conversation
from tests import tiny

QUESTION = [{"role": "user", "content": "Who keeps bees?"}]
REAL = ["qwen3", "qwen3_5_think", "qwen3_thinking_2507", "deepseek_r1_distill"]
REAL += ["llama3_2", "smollm3", "gemma3"]


def real_template(name):
    """trl has the templates of models that are gated, or too large to download."""
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def with_template(tokenizer, template):
    special = {"bos_token": "<|endoftext|>", **tokenizer.special_tokens}
    return replace(tokenizer, chat_template=template, special_tokens=special)


def as_text(tokenizer, *turns):
    messages = [{"role": role, "content": text} for role, text in turns]
    ids, _ = encode_conversation(tokenizer, messages, reply=True)
    return tokenizer.markup.decode(ids, skip_special_tokens=False)


def test_the_date_never_changes_and_an_open_think_is_closed(tokenizer):
    template = "{{ strftime_now('%d %b %Y') }}{% if add_generation_prompt %}<think>{% endif %}\n"
    tokenizer = with_template(tokenizer, template)
    assert tokenizer.chat(QUESTION) == "01 Jan 2026<think>\n</think>\n\n"
    assert tokenizer.chat(QUESTION, reply=False) == "01 Jan 2026"


def test_system_messages_become_one_at_the_start(tokenizer):
    turns = ("system", "Be brief."), ("user", "Hi"), ("system", "Be kind."), ("user", "Hello?")
    expected = ("system", "Be brief.\n\nBe kind."), ("user", "Hi"), ("user", "Hello?")
    assert as_text(tokenizer, *turns) == tokenizer.chat(
        [{"role": role, "content": text} for role, text in expected]
    )


@pytest.mark.peers
@pytest.mark.parametrize("name", REAL)
def test_transformers_gives_our_prompt_from_the_exported_template(name, checkpoint, tokenizer):
    import transformers

    ours = with_template(tokenizer, real_template(name))
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(checkpoint / "tokenizer.json"), **ours.special_tokens
    )

    def render(template):
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        return theirs.apply_chat_template(QUESTION, **options)

    prompt = ours.chat(QUESTION)
    assert render(ours.pinned_template) == prompt
    assert prompt.count("<think>") == prompt.count("</think>")
    assert (render(ours.chat_template) == prompt) == (name == "gemma3")


@pytest.mark.peers
@pytest.mark.parametrize("name", REAL)
def test_every_real_template_takes_an_untidy_chat(name, tokenizer):
    turns = [("system", "Be brief."), ("assistant", "Hello."), ("system", "Be kind.")]
    turns += [("user", "One."), ("user", "Two."), ("assistant", "Three."), ("user", "Four?")]
    text = as_text(with_template(tokenizer, real_template(name)), *turns)
    assert all(text.count(said) == 1 for _, said in turns if said != "Hello.")


def test_added_tokens_of_white_space_end_a_line_and_unused_ones_may_be_past_the_vocabulary(
    tokenizer,
):
    markup = type(tokenizer.markup).from_str(tokenizer.markup.to_str())
    markup.add_tokens(["\n\n\n", *(f"<image_{n}>" for n in range(30))])
    assert markup.get_vocab_size() > tiny.CONFIG["vocab_size"]
    gemma = replace(tokenizer, markup=markup)
    gemma.require_within(tiny.CONFIG["vocab_size"])
    assert markup.token_to_id("\n\n\n") in gemma.line_ends
