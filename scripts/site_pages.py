"""MkDocs hooks that put the repository's own pages, and what they link to, on the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = {
    "index.md": "README.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}
ATTACHED = ("LICENSE", "notebooks/*.ipynb", "experiments/**/*.*")


def on_files(files: Files, config: Any) -> Files:
    attached = (path for pattern in ATTACHED for path in ROOT.glob(pattern))
    sources = {name: ROOT / source for name, source in PAGES.items()}
    sources |= {p.relative_to(ROOT).as_posix(): p for p in attached if p.suffix != ".pyc"}
    for name, path in sources.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """On the site, `docs/` and the root are one folder."""
    return re.sub(r"\]\((docs/|\.\./)", "](", markdown).replace("](README.md", "](index.md")
