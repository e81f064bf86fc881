"""The text of a Markdown block, cut into items if it is a list or notes typed one to a line."""

import re
from collections.abc import Iterator, Sequence
from textwrap import dedent
from typing import NamedTuple

from markdown_it.tree import SyntaxTreeNode

# A long line that stops in the middle of a sentence, before one that is no item of a list.
_WRAPPED = re.compile(r"(?<=[^\n]{55}[^\s.!?:。！？|])\n *(?=[^\s*+>|-])(?!\d+[.)] |[\w ]{1,20}: )")
_SENTENCE_END = re.compile(r"[.!?][\"')”’]*\Z|[a-z]{3}\.\s|[。！？]")
_FIELD = re.compile(r"[\w -]{1,20}: ")
_GOES_ON = re.compile(r"\s|\W*(?:s?he|it|they|his|her|its|their|and|but|or|so)\b", re.IGNORECASE)
_SHORT, _LONG = 20, 160  # characters. Short items make sense only together.
_LONGEST_LABEL = 100


class Item(NamedTuple):
    text: str
    labels: tuple[str, ...] = ()
    """The lines that introduce it, the outermost first."""


def source_of(node: SyntaxTreeNode, lines: Sequence[str]) -> str:
    assert node.map
    return "\n".join(line.rstrip() for line in lines[slice(*node.map)]).strip("\n")


def unwrapped(source: str) -> str:
    return source if "```" in source else _WRAPPED.sub(" ", source).strip()


def as_label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """A line without its marks, if it can be the name of what follows. Otherwise nothing."""
    bare = text.strip("*_ ")
    opens = bare.endswith(":") or (len(bare) < longest and not re.search(r"[\d:]|[.!?]$", bare))
    return bare.rstrip(":*_ ") if opens and "\n" not in bare and len(bare) < _LONGEST_LABEL else ""


def _grouped(texts: Sequence[str], labels: tuple[str, ...]) -> list[Item]:
    kept = list(texts[:1])
    for text in texts[1:]:
        kept += [f"{kept.pop()}\n{text}" if _GOES_ON.match(text) else text]
    if kept and sum(map(len, kept)) < _SHORT * len(kept):
        kept = ["\n".join(kept)]
    return [Item(text, labels) for text in kept]


def _bullets(node: SyntaxTreeNode, lines: Sequence[str], labels: tuple[str, ...]) -> Iterator[Item]:
    """A long item with a list of its own becomes the label of that list."""
    plain: list[str] = []
    for item in node.children:
        text = dedent(source_of(item, lines))
        nests = [child.type for child in item.children] == ["paragraph", "bullet_list"]
        if nests and len(text) > _LONG and (label := as_label(item.children[0][0].content)):
            yield from _grouped(plain, labels)
            yield from _bullets(item.children[1], lines, (*labels, label))
            plain = []
        else:
            plain.append(unwrapped(text))
    yield from _grouped(plain, labels)


def items_of(node: SyntaxTreeNode, lines: Sequence[str], labels: tuple[str, ...]) -> list[Item]:
    """Prose, numbered steps and a record of fields are one item each."""
    if node.type == "bullet_list":
        return list(_bullets(node, lines, labels))
    first, *rest = own = (source := source_of(node, lines)).split("\n")
    if node.type != "paragraph" or _SENTENCE_END.search(source) or all(map(_FIELD.match, own)):
        return [Item(unwrapped(source), labels)]
    label = as_label(first, _SHORT) if rest[1:] else ""
    return _grouped(rest, (*labels, label)) if label else _grouped(own, labels)
