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
_SENTENCE_END = re.compile(r"[.!?][\"')”’]*\Z|[a-z]{3}\.\s|[。！？]")
_FIELD = re.compile(r"[\w -]{1,20}: ")
_EMAIL_DATE = re.compile(r"\s*From: .*(?:\n.+){0,9}?\n(?:Date|Sent): (.+)")
_GOES_ON = re.compile(r"\s|\W*(?:s?he|it|they|his|her|its|their|and|but|or|so)\b", re.IGNORECASE)
_SHORT_ITEM = 20  # characters. Items that are shorter on average make sense only together.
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


def _items(node: SyntaxTreeNode, lines: Sequence[str]) -> list[str]:
    """A list's items, or the lines of a paragraph that is neither prose nor a record."""
    own = (source := _source(node, lines)).split("\n")
    if node.type == "bullet_list":
        own = [_unwrapped(_source(item, lines)) for item in node.children]
    elif node.type != "paragraph" or _SENTENCE_END.search(source) or all(map(_FIELD.match, own)):
        return []
    items = own[:1]
    for line in own[1:]:
        items += [f"{items.pop()}\n{line}" if _GOES_ON.match(line) else line]
    return items


def _source(node: SyntaxTreeNode, lines: Sequence[str]) -> str:
    assert node.map
    return "\n".join(line.rstrip() for line in lines[slice(*node.map)]).strip("\n")


def _unwrapped(source: str) -> str:
    return source if "```" in source else _WRAPPED.sub(" ", source).strip()


def _parts(node: SyntaxTreeNode, lines: Sequence[str], opening: str) -> list[str]:
    """Each item is a passage, after the line that opens them all."""
    items = _items(node, lines)
    if node.type == "paragraph" and items[1:] and _is_label(items[0]):
        opening = f"{items.pop(0)}\n"
    if items and sum(map(len, items)) < _SHORT_ITEM * len(items):
        items = ["\n".join(items)]
    source = _source(node, lines)
    whole = source if node.type in (*_CODE, "front_matter") else _unwrapped(source)
    return [opening + item for item in items or [whole]]


def _is_label(line: str) -> bool:
    return line.endswith(":") or (len(line) < _SHORT_ITEM and not re.search(r"[\d:]", line))


def _blocks(text: str) -> Iterator[tuple[SyntaxTreeNode, list[str]]]:
    """Each heading, and each block's texts. A list or code stays with the line that opens it."""
    lines, opening = text.split("\n"), ""
    nodes = [node for node in SyntaxTreeNode(_markdown.parse(text)).children if node.type != "hr"]
    for node, after in zip(nodes, [*nodes[1:], None], strict=False):
        source = _unwrapped(_source(node, lines))
        opens = after and (after.type in _CODE or after.type.endswith("list"))
        if node.type == "paragraph" and opens and _is_label(source):
            opening = f"{source}\n"
        elif node.type == "heading":
            yield node, [node.children[0].content]
        else:
            is_table = node.type == "table"
            yield node, list(_rows(node, lines)) if is_table else _parts(node, lines, opening)
            opening = ""


def passages(text: str, time: str = "") -> Iterator[DocumentPassage]:
    """A passage's date is from a heading, else front matter or an email's header, else `time`."""
    time = sent[1] if (sent := _EMAIL_DATE.match(text)) and is_date(sent[1]) else time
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
            if len(node.content.strip().splitlines()) > len(dates):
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
