import pytest

from jaxmem.memory.rows import encode_pairs, make_lesson
from jaxmem.models.template import Prompt, compile_prompt
from jaxmem.tokens import Tokens


@pytest.fixture(scope="session")
def template(tokenizer):
    return compile_prompt(Prompt("Hi.", (), "{question}"), tokenizer, ["question"])


@pytest.fixture(scope="session")
def lesson(template, tokenizer):
    """From (question, answer) strings to a lesson, padded with empty rows up to `rows`."""

    def build(pairs, rows=0):
        padding = [("?", "!")] * (rows - len(pairs))
        encoded = encode_pairs(tokenizer, [*pairs, *padding])
        real = encoded.where(encoded.sources < len(pairs))
        return make_lesson(template, Tokens.of([tokenizer.end_of_turn]), real)

    return build
