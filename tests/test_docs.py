"""Runs the examples of the README and the manual, with the tiny model in place of any download."""

import inspect
import io
import pkgutil
import re
import shlex
import tomllib
from pathlib import Path

import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.settings import flatten
from jaxmem.store.settings import MemorySettings
from tests import tiny

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Blocks marked `console` are long runs, which CI or the experiments make."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_the_examples_run(page, checkpoint, hybrid, tmp_path, monkeypatch):
    def download(name, **_):
        return hybrid if "Qwen3.5" in name else checkpoint

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("My dog is called Bix."))
    tiny.write_locomo(tmp_path / "locomo10.json", ["conv-26", "conv-30"])
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for program, *arguments in (shlex.split(line, True) for line in code.splitlines()):
            if program == "jaxmem":
                main(arguments)
            elif program == "echo":
                text, arrow, name = arguments
                with Path(name).open({">": "w", ">>": "a"}[arrow], encoding="utf-8") as file:
                    print(text, file=file)
            elif program == "make":
                assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / target).read_text("latin-1"), re.MULTILINE
        )
        anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        assert not anchor or anchor in anchors


def public_functions():
    for path in re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE):
        value = pkgutil.resolve_name(path)
        yield path, value
        if value in (jaxmem.Memory, jaxmem.TextAgent, jaxmem.Tokens):
            names = (name for name in vars(value) if not name.startswith("_"))
            methods = {name: getattr(value, name) for name in names}
            yield from ((f"{path}.{n}", m) for n, m in methods.items() if callable(m))


def test_the_reference_gives_every_public_names_arguments_and_result():
    documented, faults = dict(public_functions()), []
    assert {path.rpartition(".")[2] for path in documented} >= set(jaxmem.__all__)
    for path, value in documented.items():
        text, needed = inspect.getdoc(value) or "", ["."]
        if not inspect.isclass(value):
            signature = inspect.signature(value)
            needed += [rf"^ +\**{name}:" for name in signature.parameters if name != "self"]
            needed += ["^(Returns|Yields):"] * (signature.return_annotation is not None)
        faults += [(path, part) for part in needed if not re.search(part, text, re.MULTILINE)]
    assert faults == []


def documented_defaults(*pages):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    rows = re.findall(r"^\| `([\w.]+)` \| `([^`]*)` \|", text, re.MULTILINE)
    return {key: tomllib.loads(f"value = {value}")["value"] for key, value in rows}


def defaults(settings):
    return {k: list(v) if isinstance(v, tuple) else v for k, v in flatten(settings).items()}


def test_the_manual_gives_the_defaults_that_a_stored_memory_changes():
    usual = defaults(jaxmem.Settings())
    assert documented_defaults("memory.md") == {
        key: value for key, value in defaults(MemorySettings()).items() if usual.get(key) != value
    }


def test_the_manual_gives_the_defaults_of_probing_and_pruning():
    assert documented_defaults("probes.md") == defaults(jaxmem.Probing())
    assert documented_defaults("pruning.md") == defaults(jaxmem.Pruning())


def test_the_manual_gives_the_defaults_of_profiling():
    own = {key: value for key, value in defaults(jaxmem.Profiling()).items() if "." not in key}
    assert documented_defaults("simulators.md") == own


def test_the_manual_gives_every_default():
    pages = "settings.md", "training.md", "grpo.md", "credit.md", "dialogues.md", "scaling.md"
    assert documented_defaults(*pages) == {
        key: value
        for key, value in defaults(jaxmem.Training()).items()
        if not re.match(r"prompts\.|learn\.|\w+\.sampler\.", key)
    }
