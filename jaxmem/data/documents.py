"""Cuts a Markdown document into passages that stand alone, each with its headings and its date."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from textwrap import shorten
from typing import NamedTuple

import yaml
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from mdit_py_plugins.front_matter import front_matter_plugin

from jaxmem.data.dates import is_date
from jaxmem.data.tables import row_text

_DATE_KEYS = ("date", "created", "created_at", "time")
_LONGEST_HEADING = 200  # characters
_LONG_ROW = 160  # characters, past which a row may be split
# A long line that stops in the middle of a sentence, before one that is no item of a list.
_WRAPPED = re.compile(r"(?<=[^\n]{55}[^\s.!?:。！？|])\n *(?=[^\s*+>|-])(?!\d+[.)] |[\w ]{1,20}: )")
_CODE = ("fence", "code_block")
_markdown = MarkdownIt().use(front_matter_plugin).enable("table").disable(["inline", "reference"])


class DocumentPassage(NamedTuple):
    text: str
    heading: str
    """The front matter and every heading above it, which often say whom it is about."""
    time: str


class _Heading(NamedTuple):
    level: int
    text: str
    time: str


def _front_matter(text: str) -> dict[str, str]:
    """Its keys whose values are text or lists of text, as typed. Empty if it is not YAML."""
    with suppress(yaml.YAMLError, RecursionError):
        if isinstance(fields := yaml.load(text, yaml.BaseLoader), dict):
            lists = {k: v if isinstance(v, list) else [v] for k, v in fields.items()}
            plain = {k: v for k, v in lists.items() if all(isinstance(x, str) for x in v)}
            return {key.lower(): ", ".join(values) for key, values in plain.items() if any(values)}
    return {}


def row_passage(text: str, heading: str, time: str) -> DocumentPassage:
    """Each piece of a long row is headed by its first cell."""
    first = shorten(text.partition("; ")[0], _LONGEST_HEADING) * (len(text) > _LONG_ROW)
    return DocumentPassage(text, " > ".join(filter(None, [heading, first])), time)


def _rows(table: SyntaxTreeNode, lines: Sequence[str]) -> Iterator[str]:
    rows = [row for part in table.children for row in part.children]
    header, *body = ([cell.children[0].content for cell in row.children] for row in rows)
    for row, cells in zip(rows[1:], body, strict=True):
        assert row.map
        text, line = row_text(header, cells), lines[row.map[0]]
        # The parser drops the cells that are past the header's.
        yield text if all(word in text for word in re.findall(r"\w+", line)) else f"{text}\n{line}"
    if not body:
        yield "; ".join(header)


def _blocks(text: str) -> Iterator[tuple[SyntaxTreeNode, list[str]]]:
    """Each heading, and each block's texts. A list or code stays with the line that opens it."""
    lines, opening = text.split("\n"), ""
    nodes = [node for node in SyntaxTreeNode(_markdown.parse(text)).children if node.type != "hr"]
    for node, after in zip(nodes, [*nodes[1:], None], strict=False):
        assert node.map
        source = "\n".join(line.rstrip() for line in lines[slice(*node.map)]).strip("\n")
        if node.type not in (*_CODE, "front_matter"):
            source = source if "```" in source else _WRAPPED.sub(" ", source).strip()
        opens = after and (after.type in _CODE or after.type.endswith("list"))
        if node.type == "paragraph" and opens and source.endswith(":"):
            opening = f"{source}\n"
        elif node.type == "heading":
            yield node, [node.children[0].content]
        else:
            yield node, list(_rows(node, lines)) if node.type == "table" else [opening + source]
            opening = ""


def passages(text: str, time: str = "") -> Iterator[DocumentPassage]:
    """A passage's date is from a heading that is one, else the front matter, else `time`."""
    path = [_Heading(0, "", time)]

    def here() -> tuple[str, str]:
        names = (shorten(h.text, _LONGEST_HEADING, placeholder="…") for h in path if h.text)
        return " > ".join(name for name, _ in groupby(names)), path[-1].time

    blocks = list(_blocks(text))
    for (node, texts), (after, _) in zip(blocks, [*blocks[1:], (None, [])], strict=False):
        if node.type == "front_matter":
            fields = _front_matter(node.content)
            dates = [fields.pop(key) for key in _DATE_KEYS if is_date(fields.get(key, ""))]
            named = [fields.pop("title", ""), *(f"{k}: {v}" for k, v in fields.items())]
            path = [_Heading(0, "", dates[0] if dates else time)]
            if node.content.strip():
                yield DocumentPassage(node.content.strip(), named[0], path[0].time)
            path = [path[0]._replace(text="; ".join(filter(None, named)))]
        elif node.type == "heading":
            level, [title] = int(node.tag[1]), texts
            path = [heading for heading in path if heading.level < level]
            is_last = after is None or (after.type == "heading" and int(after.tag[1]) <= level)
            if title and (is_last or len(title) > _LONGEST_HEADING):
                yield DocumentPassage(title, *here())
            dated = is_date(title)
            path.append(_Heading(level, "" if dated else title, title if dated else path[-1].time))
        else:
            make = row_passage if node.type == "table" else DocumentPassage
            yield from (make(text, *here()) for text in texts if text)
