"""Which messages of a request are remembered. A client sends its whole history every time."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import takewhile

from jaxmem.data.dates import parse_time
from jaxmem.data.records import Message
from jaxmem.data.statements import statements
from jaxmem.store.database import Database
from jaxmem.store.log import CHAT, LogRow, label
from jaxmem.store.memory import Memory
from jaxmem.store.tables import short_hash

RETRY_TIME = timedelta(hours=1)
_TASK = re.compile(
    r"\s*(?:### Task:.*<(?:chat_history|context|text)>"
    r"|Create a concise, 3-5 word (?:title|phrase)"
    r"|Your task is to reflect the speaker's likely facial expression"
    r"|You have been provided with a set of responses from various models"
    r"|(?:Query: )?History:\n(?:USER|ASSISTANT|SYSTEM): \"\"\")",
    re.DOTALL,
)


def is_task(chat: Sequence[Message]) -> bool:
    """Whether Open WebUI wrote the last message, to get a title, tags, follow-ups or the like."""
    return bool(_TASK.match(chat[-1].content))


def _copy_of(db: Database, message: Message) -> LogRow | None:
    def is_recent(time: str) -> bool:
        return (said := parse_time(time)) is not None and datetime.now(UTC) - said < RETRY_TIME

    rows = (row for row in db.rows_by([short_hash(message.content)]) if row.source == CHAT)
    same = (
        x for x in rows if (x.entry.text, x.entry.name) == (message.content, message.name.strip())
    )
    return next((row for row in same if is_recent(row.entry.time)), None)


def remember(memory: Memory, chat: Sequence[Message]) -> None:
    """Stores the user's messages that have no reply yet. An earlier one was new in its own request.

    The same words again may be a retry, or may undo a correction that came between. So they are
    kept once, as said last.
    """
    unanswered = list(takewhile(lambda message: message.role != "assistant", reversed(chat)))
    for message in reversed(unanswered):
        if message.role != "user" or not message.content.strip() or is_task([message]):
            continue
        with memory.opened.reading() as db:
            copy = _copy_of(db, message)
            is_last = copy is not None and copy.number == db.last_of(CHAT)
        if copy and (is_last or message is not chat[-1] or not statements(message.content)):
            continue
        memory.observe(message._asdict())
        if copy:
            memory.forget(label(CHAT, copy.entry.id))
