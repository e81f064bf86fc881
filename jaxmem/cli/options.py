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


def with_extractor(assignments: Sequence[str], url: str | None) -> list[str]:
    return [*assignments, *[f"extractor.url={url}"] * bool(url)]
