"""Renders a checkpoint's Jinja chat template, so that one chat always gives one prompt.

Fast weights answer the prompt that they were written under. So a template must not change with the
day, and a reply must start with the answer, and not with thinking.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxmem.errors import InputError

_TODAY = datetime(2026, 1, 1)  # stored memories depend on it
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NO_THINKING = "{% set enable_thinking = false %}"
_END_THINKING = r"{% if add_generation_prompt %}{{ '\n</think>\n\n' }}{% endif %}"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render_chat(template: str, messages: Sequence[Mapping[str, str]], **variables: Any) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    try:
        return environment.from_string(template).render(
            messages=messages, tools=None, documents=None, **variables
        )
    except jinja2.TemplateError as error:
        raise InputError(f"The model's chat template failed: {error}") from error


def always_thinks(template: str, **variables: Any) -> bool:
    """Whether it opens a reply with `<think>` even when thinking is off."""
    chat = [{"role": "user", "content": "?"}]
    prompt = render_chat(_NO_THINKING + template, chat, add_generation_prompt=True, **variables)
    return prompt.rstrip().endswith("<think>")


def pinned(template: str, **variables: Any) -> str:
    """The template with a fixed date and no thinking, whatever program renders it."""
    fixed = _DATE.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)
    if always_thinks(template, **variables):
        fixed = fixed.removesuffix("\n") + _END_THINKING
    return _NO_THINKING * ("enable_thinking" in template) + fixed
