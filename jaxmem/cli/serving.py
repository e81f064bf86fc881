"""The commands that keep a memory open: `chat`, `serve` and `mcp`."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jaxmem.cli.options import Assignments
from jaxmem.cli.store import Agent, Folder, Model, User, agrees, confirmed, opened_memory
from jaxmem.data.progress import show_progress, silent
from jaxmem.errors import InputError, require

if TYPE_CHECKING:
    from jaxmem.serving.chat import Chat
    from jaxmem.store.memory import Memory

_HELP = """\
/sources       show what the last reply was based on
/forget        forget your last message
/forget ID     forget a message, passage or file
/forget WORDS  forget all that has these words, after showing it
/quit          leave, as Ctrl-D does"""


def _forget(conversation: "Chat", memory: "Memory", argument: str) -> None:
    """Words come before an id or a file's name, and only `SOURCE#ID` is sure enough not to ask."""
    from jaxmem.store.forgetting import find
    from jaxmem.store.log import label

    target = None
    with suppress(InputError), memory.opened.reading() as db:
        target = find(db, argument)
    names: list[Any] = [argument]
    if not argument:
        names = conversation.last_said()
        require(bool(names), "You have said nothing yet.")
    elif target and target.id and "#" in argument:
        pass
    elif found := memory.about(argument):
        names = found * confirmed(found)
    else:
        require(bool(target), "Nothing has all of those words.")
        names *= agrees(f"Forget {label(*target or ())}?")
    if names:
        print(f"Forgot {conversation.forget(*names)}.")


def _act(conversation: "Chat", memory: "Memory", line: str) -> None:
    from jaxmem.cli.printing import print_evidence, printable

    command, _, argument = line.partition(" ")
    if command == "/sources":
        print_evidence(conversation.sources)
        print("The last reply had no sources.\n" * (not conversation.sources), end="")
    elif command == "/forget":
        _forget(conversation, memory, argument.strip())
    elif command.startswith("/") and command[1:].isalpha():
        print(_HELP)
    elif line:
        for piece in conversation.say(line):
            print(printable(piece), end="", flush=True)
        print()


def chat(
    memory: Folder,
    user: User = None,
    agent: Agent = "hybrid",
    model: Model = None,
    set: Assignments = (),
) -> None:
    """Talk to a memory in the terminal. It remembers what you tell it."""
    with opened_memory(memory, model, set, user=user, new=True) as opened:
        from jaxmem.serving.chat import Chat

        opened.opened.base.start_loading().result()
    quiet, on_terminal = opened.with_report(silent), sys.stdin.isatty()
    if on_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401
        print("What you say is remembered. /help lists the commands.", file=sys.stderr)
    with Chat(quiet, agent) as conversation, suppress(EOFError):
        while (line := input("> " * on_terminal).strip()) not in ("/quit", "/exit"):
            try:
                _act(conversation, quiet, line)
            except InputError as error:
                print(f"jaxmem: {error}", file=sys.stderr)
            except KeyboardInterrupt:  # it ends the reply, and not the chat
                print()
    with show_progress() as report:
        opened.with_report(report).flush()


def serve(
    memory: Folder,
    host: str = "127.0.0.1",
    port: int = 8000,
    model: Model = None,
    set: Assignments = (),
) -> None:
    """Serve OpenAI's chat completions, with a memory for each user.

    Args:
        host: The address to listen on. Any but loopback needs a key in $JAXMEM_API_KEY.
        port: 0 takes a free one.
    """
    from jaxmem.serving.guard import KEY_VARIABLE, require_key

    require_key(os.environ.get(KEY_VARIABLE, "").strip(), host)  # before any download
    with opened_memory(memory, model, set, new=True) as opened:
        from jaxmem.serving.endpoint import serve

        opened.opened.base.start_loading().result()
    serve(opened, host, port, ready=lambda url: print(f"Serving {url}", flush=True))


def mcp(memory: Folder, user: User = None, model: Model = None, set: Assignments = ()) -> None:
    """Offer remember, recall, ask and forget to an MCP host, over stdio."""
    with opened_memory(memory, model, set, user=user, new=True) as opened:
        from jaxmem.serving.mcp_tools import mcp_server

    mcp_server(opened.with_report(silent)).run()
