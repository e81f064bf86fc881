"""Prompts and chats as tokens. A prompt is tokenised once, and filled in on the device."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, groupby, starmap

from flax import struct

from jaxmem.errors import require, unknown
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.tokens import Tokens, join

_SLOT = re.compile(r"\{(\w+)\}")
MARK = "\ue000"  # a private-use character, which carries a slot through the chat template


@dataclass(frozen=True)
class Prompt:
    """A few-shot prompt. `user` and `reply` hold slots, such as `{question}`."""

    system: str
    examples: tuple[tuple[str, str], ...]
    """Worked turns: the user's text, and the assistant's."""
    user: str
    reply: str = ""
    """The start of the assistant's turn, which the model continues."""
    chat: bool = True
    """Use the model's chat template. Otherwise the turns run together as plain text."""
    multiline: bool = False
    """A line break does not end the reply."""


class Template(struct.PyTreeNode):
    """head, slot, piece, slot, piece, ... The head is the same for every row: prefill it once."""

    head: Tokens
    pieces: tuple[Tokens, ...]
    slots: tuple[str, ...] = struct.field(pytree_node=False)
    spaced: frozenset[str] = struct.field(pytree_node=False)
    """Slots that follow a space. It is part of their first token, so their text must bring it."""

    def fill(self, **values: Tokens | None) -> Tokens:
        """All that follows the head. A slot without a value is left empty."""
        parts = []
        for slot, piece in zip(self.slots, self.pieces, strict=True):
            value = values.get(slot)
            parts += [piece] if value is None else [value, piece]
        return join(*parts)

    def tokens_before(self, slot: str) -> int:
        """In what `fill` gives, if the slots before this one are empty."""
        return sum(piece.width for piece in self.pieces[: self.slots.index(slot)])

    def encode(self, tokenizer: Tokenizer, slot: str, text: str) -> list[int]:
        return tokenizer.encode(" " * (slot in self.spaced) + text)


def compile_prompt(prompt: Prompt, tokenizer: Tokenizer, slots: Collection[str]) -> Template:
    """Tokenises all but the slots. Users' text never passes through the chat template."""

    def mark(match: re.Match[str]) -> str:
        if match[1] not in slots:
            raise unknown("prompt slot", match[1], slots)
        return MARK + match[1] + MARK

    user, reply = _SLOT.sub(mark, prompt.user), _SLOT.sub(mark, prompt.reply)
    if prompt.chat:
        turns = [("system", prompt.system)] if prompt.system else []
        for asked, answered in prompt.examples:
            turns += [("user", asked), ("assistant", answered)]
        turns.append(("user", user))
        opening = tokenizer.chat([{"role": role, "content": text} for role, text in turns])
    else:
        blocks = [prompt.system, *(asked + answered for asked, answered in prompt.examples), user]
        opening = tokenizer.special_tokens.get("bos_token", "") * _starts_with_bos(tokenizer)
        opening += "\n\n".join(filter(None, blocks))

    parts = (opening + reply).split(MARK)
    texts, names = parts[::2], parts[1::2]
    for slot in slots:
        require(slot in names, f"The prompt {prompt.user!r} needs the slot {{{slot}}}.")
    spacing = {(name, text.endswith(" ")) for name, text in zip(names, texts, strict=False)}
    require(len(spacing) == len(slots), "A repeated slot must follow a space always or never.")
    head, *pieces = (Tokens.of(tokenizer.encode_markup(text.removesuffix(" "))) for text in texts)
    spaced = frozenset(name for name, after_space in spacing if after_space)
    return Template(head, tuple(pieces), tuple(names), spaced)


def filled(text: str, /, **slots: str) -> str:
    """In one pass, so that a value which looks like a slot stays as it is."""
    return _SLOT.sub(lambda match: slots.get(match[1], match[0]), text)


def _starts_with_bos(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.markup.encode("", add_special_tokens=True).ids)


def _acceptable(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]]
) -> list[Mapping[str, str]]:
    """One system message, at the start: many templates refuse or drop any other.

    Where turns must alternate, a speaker's are joined, and any before the user's are left out.
    """

    def joined(role: str, some: Iterable[Mapping[str, str]]) -> Mapping[str, str]:
        return {"role": role, "content": "\n\n".join(message["content"] for message in some)}

    system = [message for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    if tokenizer.alternates:
        sides = groupby(turns, lambda m: "assistant" if m["role"] == "assistant" else "user")
        turns = list(dropwhile(lambda m: m["role"] != "user", starmap(joined, sides)))
    return [joined("system", system)] * bool(system) + turns


def encode_conversation(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]], reply: bool = False
) -> tuple[list[int], list[bool]]:
    """Token ids, and which are to be learned: each reply, and the token that ends it.

    The template sees a number in place of each text, so that no text can become markup.
    With `reply`, the ids end with the opening of the next reply.
    """
    messages = _acceptable(tokenizer, messages)
    numbered = [{"role": m["role"], "content": f"{MARK}{n}{MARK}"} for n, m in enumerate(messages)]
    opening, *parts = tokenizer.chat(numbered, reply=reply).split(MARK)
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
