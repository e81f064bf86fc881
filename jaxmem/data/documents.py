"""Cuts a Markdown document into passages that stand alone, each with its headings and its date."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from email.parser import HeaderParser
from itertools import groupby
from textwrap import shorten
from typing import NamedTuple

import yaml
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from mdit_py_plugins.front_matter import front_matter_plugin

from jaxmem.data.dates import date_in, is_date
from jaxmem.data.lists import Item, as_label, items_of, source_of, unwrapped
from jaxmem.data.tables import row_text

_DATE_KEYS = ("date", "created", "created_at", "time")
_LONGEST_HEADING = 200  # characters
_LONGEST_HEADER = 10_000  # characters of an email
_LONG_ROW = 160  # characters, past which a row may be split
_DATE_LINE = re.compile(r"\A\W*date\W+(.+)|^\W*created\W+(.+)", re.IGNORECASE | re.MULTILINE)
_NO_TITLE = re.compile(r"notes?|todo|readme|index|untitled|doc(ument)?|text|file|[a-z]{0,2}", re.I)
# A date in any other heading may be that of a plan, and not of the writing.
_IS_LOG = re.compile(r"^\d|\b(?:meeting|minutes|notes|standup|call|diary|journal|log)\b", re.I)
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


def _blocks(text: str) -> Iterator[tuple[SyntaxTreeNode, list[Item]]]:
    """Each block's items. A list or code keeps the line that opens it."""
    lines, opening = text.split("\n"), ""
    nodes = [node for node in SyntaxTreeNode(_markdown.parse(text)).children if node.type != "hr"]
    for node, after in zip(nodes, [*nodes[1:], None], strict=False):
        source, following = source_of(node, lines), after.type if after else ""
        if node.type == "paragraph" and following.endswith("list") and as_label(source):
            opening = as_label(source)
            continue
        if node.type == "paragraph" and following in _CODE and source.endswith(":"):
            opening = f"{unwrapped(source)}\n"
            continue
        if node.type == "heading":
            yield node, [Item(node.children[0].content)]
        elif node.type == "table":
            yield node, list(map(Item, _rows(node, lines)))
        elif node.type in (*_CODE, "front_matter"):
            yield node, [Item(opening + source)]
        else:
            yield node, items_of(node, lines, (opening,))
        opening = ""


def _top(text: str, blocks: Sequence[tuple[SyntaxTreeNode, list[Item]]], name: str) -> _Heading:
    """An email's subject and date. Or the file's name, and a date under the title."""
    if (headers := HeaderParser().parsestr(text[:_LONGEST_HEADER]))["From"]:
        sent = str(headers["Date"] or headers["Sent"])
        return _Heading(0, str(headers["Subject"] or ""), sent * is_date(sent))
    texts = [(node.tag, items[0].text) for node, items in blocks[:3] if items]
    title = next((text for tag, text in texts[:2] if tag == "h1"), "")
    first = next((text for tag, text in texts if tag == "p"), "")
    said = (line := _DATE_LINE.search(first)) and (line[1] or line[2])
    day = said if said and is_date(said) else ""
    untitled = not (title or is_date(name) or _NO_TITLE.fullmatch(re.sub(r"[\W\d_]", "", name)))
    return _Heading(0, name.replace("_", " ") * untitled, day)


def passages(text: str, time: str = "", name: str = "") -> Iterator[DocumentPassage]:
    """`time` and `name` are the file's, and count where the text has no date or title."""
    blocks = list(_blocks(text))
    top = _top(text, blocks, name)
    path = [top := top._replace(time=top.time or time)]

    def here(*labels: str) -> tuple[str, str]:
        names = filter(None, [*(heading.text for heading in path), *labels])
        short = (shorten(name, _LONGEST_HEADING, placeholder="…") for name in names)
        return " > ".join(name for name, _ in groupby(short)), path[-1].time

    for (node, items), (after, _) in zip(blocks, [*blocks[1:], (None, [])], strict=False):
        if node.type == "front_matter":
            fields = _front_matter(node.content)
            dates = [fields.pop(key) for key in _DATE_KEYS if is_date(fields.get(key, ""))]
            named = [fields.pop("title", top.text), *(f"{k}: {v}" for k, v in fields.items())]
            path = [_Heading(0, "; ".join(filter(None, named)), dates[0] if dates else top.time)]
            if len(node.content.strip().splitlines()) > len(dates):
                yield DocumentPassage(node.content.strip(), named[0], path[0].time)
        elif node.type == "heading":
            level, [(title, _)] = int(node.tag[1]), items
            path = [heading for heading in path if heading.level < level]
            is_last = after is None or (after.type == "heading" and int(after.tag[1]) <= level)
            if title and (is_last or len(title) > _LONGEST_HEADING):
                yield DocumentPassage(title, *here())
            if is_date(title):
                path.append(_Heading(level, "", title))
            else:
                day = date_in(title) if _IS_LOG.search(title) else ""
                path.append(_Heading(level, title, day or path[-1].time))
        else:
            make = row_passage if node.type == "table" else DocumentPassage
            yield from (make(text, *here(*labels)) for text, labels in items if text)
