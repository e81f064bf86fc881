"""A chat as a prompt's tokens, and a reply's tokens as text that grows."""

from collections.abc import Sequence

from jaxmem.data.records import Message
from jaxmem.errors import InputError
from jaxmem.models.template import encode_conversation
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.prompts import with_notes
from jaxmem.rollout.reader import for_a_chat
from jaxmem.sampling.stream import DecodeRow
from jaxmem.store.settings import ChatConfig


class PromptTooLongError(InputError):
    """The last message does not fit `answering.context_tokens`."""


def require_room(settings: ChatConfig, tokens: int) -> None:
    if tokens > (room := settings.context_tokens - settings.max_tokens):
        raise PromptTooLongError(
            f"The last message makes a prompt of {tokens} tokens, and there is room for {room}. "
            "Shorten it, or raise answering.context_tokens."
        )


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    lines: Sequence[str],
    settings: ChatConfig,
) -> list[int]:
    """The system messages, and as many of the last exchanges as fit. Evidence opens the last."""
    system = [message for message in messages if message.role == "system"]
    turns = [message for message in messages if message.role != "system"]
    asking = [number for number, turn in enumerate(turns) if turn.role == "user"]
    if lines:
        last = turns[asking[-1]]
        turns[asking[-1]] = last._replace(content=with_notes(lines, last.content))

    room, prompt = settings.context_tokens - settings.max_tokens, []
    for first in sorted({0, *asking}, reverse=True):
        shown = [{"role": m.role, "content": m.content.strip()} for m in system + turns[first:]]
        longer, _ = encode_conversation(tokenizer, shown, reply=True)
        if len(longer) > room:
            break
        prompt = longer
    require_room(settings, len(prompt or longer))
    return prompt


class ReplyText:
    """Gives a row's text in pieces, and ends the row before any of the `stop` strings.

    A reader may reject its answer with its last token. So its row is held back, and then its tokens
    become those of what is shown, up to `reader_tokens`. That is 0 for any other row.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), reader_tokens: int = 0
    ) -> None:
        self._tokenizer, self._stop, self.text = tokenizer, list(filter(None, stop)), ""
        self._reader_tokens = reader_tokens

    def more(self, row: DecodeRow) -> str:
        """What is new. Half a character, a space, or what may become a stop string, waits."""
        if most := self._reader_tokens:
            if not row.finish:
                return ""
            shown = self._tokenizer.encode(for_a_chat(self._tokenizer.decode(row.tokens)))
            row.tokens, row.finish = shown[:most], "length" if len(shown) > most else row.finish
        text = self._tokenizer.decode(row.tokens).lstrip()
        if ends := [text.index(stop) for stop in self._stop if stop in text]:
            text, row.finish = text[: min(ends)], "stop"
        elif row.finish:
            text = text.rstrip()
        else:
            text = text.rstrip("\ufffd")
            begun = (n for n in range(len(text)) if any(x.startswith(text[n:]) for x in self._stop))
            text = text[: next(begun, None)].rstrip()
        piece = text[len(self.text) :]
        self.text += piece
        return piece
