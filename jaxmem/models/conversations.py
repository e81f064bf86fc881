"""A whole conversation as token ids, under the model's chat template."""

from collections.abc import Mapping, Sequence

from jaxmem.models.template import MARK
from jaxmem.models.tokenizer import Tokenizer


def encode_conversation(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]]
) -> tuple[list[int], list[bool]]:
    """Token ids, and which are to be learned: each reply, and the token that ends it.

    The template sees a number in place of each text, so that no text can become markup.
    """
    numbered = [{"role": m["role"], "content": f"{MARK}{n}{MARK}"} for n, m in enumerate(messages)]
    opening, *parts = tokenizer.chat(numbered, reply=False).split(MARK)
    ids = tokenizer.encode_markup(opening)
    targets = [False] * len(ids)
    for number, markup in zip(parts[::2], parts[1::2], strict=True):
        message, closing = messages[int(number)], tokenizer.encode_markup(markup)
        text = tokenizer.encode(message["content"])
        ends = (n for n, token in enumerate(closing, 1) if token in tokenizer.stop_tokens)
        learned = (len(text) + next(ends, 0)) * (message["role"] == "assistant")
        ids += text + closing
        targets += [n < learned for n in range(len(text) + len(closing))]
    return ids, targets
