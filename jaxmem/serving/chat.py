"""A conversation that remembers what it is told."""

from collections.abc import Iterator
from typing import Self

from jaxmem.data.records import Message
from jaxmem.errors import require
from jaxmem.serving.flushing import Flusher
from jaxmem.store.log import CHAT
from jaxmem.store.memory import Memory
from jaxmem.store.recalling import Evidence


class Chat:
    """A conversation with a memory. The user's messages are stored, and the replies are not.

    Use it in a `with` block. Messages go into the weights in the background, between replies.

    Attributes:
        messages: the conversation so far.
        sources: the evidence that the last reply was shown.
    """

    def __init__(self, memory: Memory, agent: str = "hybrid") -> None:
        self._memory, self._agent, self._flusher = memory, agent, Flusher(memory.opened)
        self.messages: list[Message] = []
        self.sources: list[Evidence] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flusher.close()

    def say(self, text: str) -> Iterator[str]:
        """Stores a message, and starts the reply.

        Args:
            text: the user's message.

        Returns:
            An iterator over pieces of the reply.
        """
        require(bool(text.strip()), "The message is empty.")
        with self._flusher.paused():
            chat = [*self.messages, Message("user", text)]
            reply = self._memory.replier.assistant_request(chat, self._agent)
            [id_] = self._memory.observe(text)
        self._flusher.later(self._memory)
        self.messages.append(Message("user", text, id=id_))
        self.sources = reply.evidence
        return self._kept(self._memory.replier.pieces(reply))

    def _kept(self, pieces: Iterator[str]) -> Iterator[str]:
        said = ""
        try:
            with self._flusher.paused():
                for piece in pieces:
                    said += piece
                    yield piece
        finally:
            self.messages.append(Message("assistant", said))

    def last_said(self) -> list[Evidence]:
        """The user's last message of this conversation, if there is one, as `forget` takes it."""
        return [Evidence(m.content, CHAT, m.id) for m in self.messages if m.role == "user"][-1:]

    def forget(self, *names: str | Evidence) -> str:
        """As `Memory.forget`. The conversation starts anew, since any reply may repeat the fact.

        Args:
            *names: one or more, as for `Memory.forget`.

        Returns:
            What was removed.
        """
        with self._flusher.paused():
            forgotten = self._memory.forget(*names)
        self.messages, self.sources = [], []
        return forgotten
