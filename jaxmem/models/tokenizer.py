"""A checkpoint's tokenizer, chat template and stop tokens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from jaxmem.data.files import read_json_object, read_utf8, whole_characters
from jaxmem.data.hub import checkpoint_folder
from jaxmem.errors import InputError, require
from jaxmem.models.chat_template import pinned, render_chat


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Encodes markup, which may hold special tokens, separately from plain text, which may not."""

    markup: tokenizers.Tokenizer
    plain: tokenizers.Tokenizer
    """The same vocabulary, with no added tokens."""
    chat_template: str
    special_tokens: Mapping[str, str]
    """`eos_token` and the like, as chat templates name them."""
    stop_tokens: tuple[int, ...]

    def encode(self, text: str) -> list[int]:
        """Text stays text, even if it spells a special token."""
        return self.plain.encode(whole_characters(text), add_special_tokens=False).ids

    def encode_markup(self, markup: str) -> list[int]:
        """For a rendered template. Never pass users' text here."""
        return self.markup.encode(markup, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.markup.decode(list(ids), skip_special_tokens=True)

    def chat(self, messages: Sequence[Mapping[str, str]], *, reply: bool = True) -> str:
        """The messages as markup and, if `reply`, the start of a reply without thinking."""
        template, special = self.pinned_template, self.special_tokens
        return render_chat(template, messages, add_generation_prompt=reply, **special)

    @cached_property
    def pinned_template(self) -> str:
        return pinned(self.chat_template, **self.special_tokens)

    @cached_property
    def alternates(self) -> bool:
        """Whether the template refuses two turns of one speaker in a row, as Gemma's does."""
        try:
            return not self.chat([{"role": "user", "content": "?"}] * 2)
        except InputError:
            return True

    def require_within(self, vocab_size: int) -> None:
        """Text cannot give an added token, and Gemma 3 has one for images past its vocabulary."""
        added = self.markup.get_added_tokens_decoder()
        used = (token for token, x in added.items() if x.content in self.chat_template)
        largest = max(*self.plain.get_vocab().values(), *used, *self.stop_tokens)
        require(
            largest < vocab_size,
            f"The tokenizer has the token id {largest}, but the model's "
            f"vocab_size is {vocab_size}.",
        )

    @cached_property
    def end_of_turn(self) -> int:
        """The stop token with which the chat template closes a reply."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<reply>"}]
        closing = self.encode_markup(self.chat(turns, reply=False).rpartition("<reply>")[2])
        return next((token for token in closing if token in self.stop_tokens), self.stop_tokens[0])

    @cached_property
    def line_ends(self) -> tuple[int, ...]:
        """The stop tokens, and those with a line break."""
        return *self.stop_tokens, *(token for token, s in self.spellings.items() if "\n" in s)

    @cached_property
    def spellings(self) -> dict[int, str]:
        """The text of each ordinary token, as it reads in the middle of a line."""
        added = self.markup.get_added_tokens_decoder()  # Gemma's line breaks are among them
        reserved = {*(n for n, x in added.items() if x.content.strip("▁ \t\n")), *self.stop_tokens}
        ids = sorted(set(self.markup.get_vocab().values()) - reserved)
        # Some decoders drop the first token's space, so decode each one behind another.
        anchor = self.encode("a")
        skip = len(self.decode(anchor))
        texts = self.markup.decode_batch([[*anchor, token] for token in ids])
        return {token: text[skip:] for token, text in zip(ids, texts, strict=True)}


def load_tokenizer(model: str | Path, *, chat: bool = True) -> Tokenizer:
    """Loads a checkpoint's tokenizer.

    Args:
        model: a Hugging Face id or a checkpoint folder.
        chat: also load the chat template, and refuse a checkpoint that has none.

    Returns:
        The tokenizer, with its special tokens and stop tokens.
    """
    folder = checkpoint_folder(model, weights=False)

    def optional(name: str) -> dict[str, Any]:
        return read_json_object(folder / name) if (folder / name).exists() else {}

    markup, plain = _tokenizers(folder / "tokenizer.json")
    config = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    special = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    stops = [markup.token_to_id(special.get("eos_token", ""))]
    for name in ("generation_config.json", "config.json"):
        ids = optional(name).get("eos_token_id")
        stops += ids if isinstance(ids, list) else [ids]
    stop_tokens = tuple(dict.fromkeys(token for token in stops if token is not None))
    require(bool(stop_tokens), f"{folder} names no eos_token and no eos_token_id.")
    template = _chat_template(folder, config) if chat else ""
    return Tokenizer(markup, plain, template, special, stop_tokens)


def _tokenizers(path: Path) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
    spec = _without_leading_space(read_json_object(path)) | {"truncation": None, "padding": None}
    try:
        markup = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return markup, tokenizers.Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
    except Exception as error:  # the library raises the base class
        raise InputError(f"{path} is not a valid tokenizer: {error}") from error


def _without_leading_space(spec: dict[str, Any]) -> dict[str, Any]:
    """SentencePiece puts a space before every string, which is wrong for a prompt's pieces."""

    def edit(node: Any) -> Any:
        if isinstance(node, list):
            return [edit(child) for child in node if child != {"type": "Prepend", "prepend": "▁"}]
        if isinstance(node, dict):
            never = {"prepend_scheme": "never"} if "prepend_scheme" in node else {}
            return {key: edit(value) for key, value in node.items()} | never
        return node

    return spec | {stage: edit(spec.get(stage)) for stage in ("normalizer", "pre_tokenizer")}


def _chat_template(folder: Path, config: dict[str, Any]) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return read_utf8(path)
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not template:
        raise InputError(f"{folder} has no chat template. Use the model's Instruct version.")
    return template
