"""Options that several commands take."""

from collections.abc import Sequence
from typing import Annotated

import tyro

Assignments = Annotated[
    tyro.conf.UseAppendAction[tuple[str, ...]],
    tyro.conf.arg(metavar="KEY=VALUE", help="Change a setting. May be given many times."),
]
Extractor = Annotated[
    str | None,
    tyro.conf.arg(
        metavar="URL",
        help="An OpenAI-compatible server that writes the pairs, and is sent the text. Name its "
        "model with --set extractor.model=NAME.",
    ),
]
Rule = Annotated[
    str | None,
    tyro.conf.arg(
        metavar="RULE",
        help="The write rule: gated (the default), graft, ridge, sgd, or your own as module:Name.",
    ),
]


def with_rule(assignments: Sequence[str], rule: str | None) -> list[str]:
    return [*assignments, *[f"rule={rule}"] * bool(rule)]


def with_extractor(assignments: Sequence[str], url: str | None) -> list[str]:
    return [*assignments, *[f"extractor.url={url}"] * bool(url)]
