"""The texts are model-written, and their people are invented."""

import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmem
from jaxmem.cli.main import main

PAIRS = [("Who runs the café?", 'Zoë "Z" Marr, junior'), ("What is the code?", "007")]
MESSAGES = [("user", "I’m in Zürich.\nFor now."), ("assistant", "Noted.")]


def table(rows, separator):
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


ROWS = [("Question", " ANSWER "), *PAIRS]
CLEAN = {
    "a.txt": ("Café notes\n\nThe rent is €640.\n", [("Café notes\n\nThe rent is €640.",)]),
    "a.CSV": (table(ROWS, ","), PAIRS),
    "b.csv": (table([("Our quiz",), (), *ROWS, ("", "")], ";"), PAIRS),
    "c.csv": ("sep=|\n" + table(ROWS, "|"), PAIRS),
    "a.tsv": (table([(n, a, q) for n, (q, a) in enumerate(ROWS)], "\t"), PAIRS),
    "a.json": (as_json([{"Question": q, "answer ": a} for q, a in PAIRS]), PAIRS),
    "b.json": (as_json({"chat": [{"from": r.upper(), "value": c} for r, c in MESSAGES]}), MESSAGES),
    "a.jsonl": ("\n\n".join(as_json({"role": r, "content": c}) for r, c in MESSAGES), MESSAGES),
}


@pytest.mark.parametrize("name", CLEAN)
def test_every_format_reads_the_same_however_it_is_saved(name, tmp_path):
    text, expected = CLEAN[name]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "windows-1252"):
        for ending in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(text.replace("\n", ending).encode(encoding))
            assert [record[:2] for record in jaxmem.read_file(tmp_path / name)] == expected


CELLS = st.text('ab1 ,;|\t"\né', min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_comes_back(tmp_path_factory, pairs, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(table([("question", "answer"), *pairs], separator))
    assert jaxmem.read_file(path) == pairs


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.tsv", 'q\ta\nBook?\t"Salt" by Ines\n', ("Book?", '"Salt" by Ines')),
        ("a.json", '{"q": "Price?", "a": 12.50}', ("Price?", "12.50")),
        ("a.json", '{"instruction": "Add", "input": "1, 2", "output": 3}', ("Add\n\n1, 2", "3")),
        (
            "a.json",
            '{"role": "user", "content": [{"text": "See"}, {"type": "image_url"}, "it"]}',
            ("user", "See\n[image_url]\nit", "", "", ""),
        ),
        (
            "a.json",
            '{"role": "AI", "content": null, "tool_calls": [{"name": "look"}]}',
            ("assistant", '{"name": "look"}', "", "", ""),
        ),
        (
            "a.json",
            '{"speaker": "Noor", "text": "Hi", "timestamp": 1700000000, "id": 7}',
            ("user", "Hi", "Noor", "1700000000", "7"),
        ),
        (
            "a.json",
            '{"q": "Mass?", "a": {"value": 5, "unit": "kg"}}',
            ("Mass?", '{"value": "5", "unit": "kg"}'),
        ),
        ("a.json", '{"q": "Who?", "a": {"type": "profile"}}', ("Who?", '{"type": "profile"}')),
        (
            "a.json",
            '{"q": "Who?", "answers": {"text": ["Bo"], "answer_start": [3]}}',
            ("Who?", "Bo"),
        ),
        ("a.csv", "question,A,B,answer\nWho?,Cy,Bo,Bo", ("Who?", "Bo", "", "A: Cy; B: Bo")),
        ("a.csv", "Questions, answers\nanswer,question\nBo,Who?", ("Who?", "Bo")),
        ("a.csv", "| question | answer |\n|---|:-:|\n| Who? | Bo |", ("Who?", "Bo")),
    ],
)
def test_no_text_is_lost_or_changed(name, text, expected, tmp_path):
    (tmp_path / name).write_text(text)
    assert jaxmem.read_file(tmp_path / name) == [expected]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", " \n", "empty"),
        ("a.txt", "GIF\0\0\1", "not a text file"),
        ("a.xlsx", "text", "not of a type that jaxmem reads"),
        ("a.pdf", "text", "damaged, or not a PDF"),
        ("a.docx", "text", "damaged, encrypted, or not a Word document"),
        ("a.html", "<script>x = 1</script>", "no text"),
        ("a.json", "[]", "empty"),
        ("a.json", '[\n{"q": "Who?", "a": "B', "line 2"),
        ("a.json", '{"q": "Who?", "a": "Bo", "a": "Cy"}', "key 'a' twice"),
        ("a.json", "[" * 101 + "]" * 101, "more than 100 levels"),
        ("b.json", "[" * 100_000, "more than 100 levels"),
        ("a.jsonl", '{"q": "Who?", "a": "Bo"}\n{"shelf": 1}', "line 2: .* found shelf"),
        ("a.csv", "question,answer\nWho?,Bo\n\n,Cy", "line 4: there is no question"),
        ("a.csv", "question,answer\nWho, then?,Bo", "line 2: there are more cells"),
        ("a.csv", 'question,answer\nWho?,"Bo\nWhy?,So', "line 2: a quote .* never closed"),
        ("a.csv", "Question,A,B,Correct\nWho?,Cy,Bo,B", "line 2: .* A and B look like choices"),
        ("a.csv", "item,count\nnail,4\ntack,2\nbolt, long,4", "line 4: there are more cells"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_its_place(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(jaxmem.InputError, match=f"{name}.*{cause}"):
        jaxmem.read_file(tmp_path / name)


def test_records_are_found_under_every_key_and_other_lists_are_not_records(tmp_path):
    reply = {"role": "user", "content": "2", "replies": [{"role": "bot", "content": "3"}]}
    value = {"faq": [{"q": "?", "a": "1"}], "tools": [{"name": "look"}], "messages": [reply]}
    (tmp_path / "a.json").write_text(json.dumps(value))
    assert [record[1] for record in jaxmem.read_file(tmp_path / "a.json")] == ["1", "2", "3"]


def test_a_name_that_the_system_refuses_is_one_error():
    for call in (jaxmem.read_file, jaxmem.Memory.open):
        with pytest.raises(jaxmem.InputError, match="too long"):
            call("x" * 300)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(jaxmem.InputError, match="limit of 50 MB"):
        jaxmem.read_file(tmp_path / "big.txt")


def test_awkward_files_of_the_public_data(public_data, tmp_path, capsys):
    if not (expected := public_data.parent / "inputs/expected.json").exists():
        pytest.skip("there is no folder of inputs beside the data")
    for name, case in json.loads(expected.read_text()).items():
        command = ["learn", str(expected.with_name(name)), "--memory", str(tmp_path), "--dry-run"]
        if name == "stock-list.csv":  # it was written down before ordinary tables were read
            main(command)
            assert capsys.readouterr().out.count("shelf: ") > 1
        elif "error" in case:
            with pytest.raises(SystemExit, match="2"):
                main(command)
            said = capsys.readouterr().err
            assert name in said and all(p in said for p in re.findall(r"line \d", case["error"]))
        else:
            main(command)
            records = map(json.loads, capsys.readouterr().out.splitlines())
            assert [{k: v for k, v in r.items() if k != "source"} for r in records] == case[
                "records"
            ]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("A reunião de amanhã é às três, na sala do João. Não te esqueças do cartão.", "cp1252"),
        ("Запасной ключ лежит у соседки, в синей коробке.", "cp1251"),
        ("Zapasowy klucz leży w żółtej skrzynce, obok drzwi sąsiadki.", "cp1250"),
        ("予備の鍵は台所の青い缶の中にあります。", "shift_jis"),
        ("备用钥匙放在厨房的蓝色罐子里。", "gb18030"),
        ("Price £5", "cp1252"),
    ],
)
def test_text_in_a_regional_encoding(text, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert jaxmem.read_file(tmp_path / "a.txt") == [(text,)]


ADA, BO = "Name: Ada; Fee: 1,50", "Name: Bo; Fee: 2,75"


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Name;Fee\nAda;1,50\nBo;2,75", [ADA, BO]),
        ('sep=,\n,Name,Fee\n0,Ada,"1,50"\n1,Bo,"2,75"', [ADA, BO]),
        ("Dues\t\n\nName\tFee\nAda\t1,50\nName\tFee\nBo\t2,75", ["Dues", ADA, BO]),
        ("Ada,0113 496\nBo,0113 877", ["Ada; 0113 496", "Bo; 0113 877"]),
        ("Who,2024,2025\nAda,,7", ["Who: Ada; 2025: 7"]),
        ("Guests\nAda", ["Guests", "Ada"]),
    ],
)
def test_an_ordinary_table_keeps_its_header_in_each_row(text, rows, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert [row.text for row in jaxmem.read_file(tmp_path / "a.csv")] == rows


def test_a_folder_is_read_whole_and_what_is_skipped_is_named(tmp_path, capsys, monkeypatch):
    files = {"b.md": "Bee", "a/c.txt": "Sea", ".hidden.md": "No", ".git/d.md": "No"}
    files |= {"e.png": "No", "f.md": "", "old/memory.json": "{}", "old/.lock": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{"q": "Who?", "a": "Bo"}')))
    main(["learn", str(tmp_path), "-", "--text", "[x] done", "--memory", "none", "--dry-run"])
    out, warnings = capsys.readouterr()
    records = [list(json.loads(line).values())[2:] for line in out.splitlines()]
    assert records == [["Bee"], ["Sea"], ["[x] done"], ["Who?", "Bo"]]
    assert re.findall(r"Skipped: \S*/(\S+)", warnings) == ["e.png", "f.md", "old"]


@pytest.mark.parametrize(
    ("name", "text", "clean"),
    [
        ("a.md", "#\xa0Bo\n-\xa0tall", "# Bo\n- tall"),
        ("a.csv", "```csv\nq,a\nWho?,Bo\xa0Li\n```", "q,a\nWho?,Bo Li"),
    ],
)
def test_pasted_text_reads_as_typed_text(name, text, clean, tmp_path):
    (tmp_path / name).write_text(text, "utf-8")
    (tmp_path / f"clean-{name}").write_text(clean)
    assert jaxmem.read_file(tmp_path / name) == jaxmem.read_file(tmp_path / f"clean-{name}")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Wifi,heron-blue\nAlarm,4417", ["Wifi; heron-blue", "Alarm; 4417"]),
        (
            "Date,Code\n2025-06-01,9902\n2025-01-01,4417",
            ["Date: 2025-01-01; Code: 4417", "Date: 2025-06-01; Code: 9902"],
        ),
    ],
)
def test_a_table_of_settings_has_no_header_and_a_dated_one_is_oldest_first(text, rows, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert [row.text for row in jaxmem.read_file(tmp_path / "a.csv")] == rows


def test_open_webuis_reasoning_is_left_out(tmp_path):
    content = '<details type="reasoning" done="true">\nMaybe 1234.\n</details>\nI cannot tell.'
    history = {"messages": {"1": {"role": "assistant", "content": content}}, "currentId": "1"}
    (tmp_path / "a.json").write_text(json.dumps([{"chat": {"history": history}}]))
    assert [x.content for x in jaxmem.read_file(tmp_path / "a.json")] == ["I cannot tell."]
