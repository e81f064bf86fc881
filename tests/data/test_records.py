import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmem
from jaxmem.data import json_records as records

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\ufeff"))
VALUES = st.recursive(st.none() | st.integers(-(2**62), 2**62) | TEXT, st.lists, max_leaves=5)


@given(
    st.lists(st.dictionaries(TEXT, VALUES), min_size=1, max_size=4),
    st.integers(1, 40),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([None, 1, "lines"]),
)
def test_records_are_the_same_whole_or_streamed_in_any_pieces(
    tmp_path_factory, values, chunk, encoding, layout
):
    if layout == "lines":
        text = "\r\n".join(json.dumps(value, ensure_ascii=False) for value in values)
    else:
        text = json.dumps(values, indent=layout, ensure_ascii=False)
    (path := tmp_path_factory.mktemp("records") / "file").write_bytes(text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        assert [value for _, value in records.read_records(path)] == values
        patch.setattr(records, "STREAMED_FROM", 0)
        patch.setattr(records, "_CHUNK", chunk)
        assert [value for _, value in records.read_records(path)] == values


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"a": 1},\n{"a": 2}\n{"a": 3}]', "line 3: invalid JSON"),
        ('[{"a": 1},\n{"a": 2}', "line 2: invalid JSON"),
        ('[{"a": 1},\n]', "line 2: invalid JSON"),
        ('{"a": 1}\n\n{"a":\n tru}\n{}', "line 4: invalid JSON"),
    ],
)
def test_a_fault_names_its_line_or_when_streamed_its_record(tmp_path, monkeypatch, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(jaxmem.InputError, match=cause):
        list(records.read_records(tmp_path / "file"))
    monkeypatch.setattr(records, "STREAMED_FROM", 0)
    with pytest.raises(jaxmem.InputError, match=r"record [23]: invalid JSON"):
        list(records.read_records(tmp_path / "file"))


def test_a_list_on_one_line_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "STREAMED_FROM", 10_000)
    (tmp_path / "file").write_text(json.dumps([{"text": "x" * 20_000}] * 1000))
    tracemalloc.start()
    assert sum(1 for _ in records.read_records(tmp_path / "file")) == 1000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "file").stat().st_size / 2
