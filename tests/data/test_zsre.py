import json

from jaxmem.data.zsre import CATEGORIES, Zsre, read_zsre


def test_each_edit_is_taught_once_and_asked_three_ways(tmp_path):
    records = [
        {
            "src": f"Who built tower {n}?",
            "alt": f"Ada {n}",
            "answers": ["the truth, which an edit replaces"],
            "rephrase": f"Tower {n} is whose work?",
            "loc": "nq question: who sang it",
            "loc_ans": "Bo",
        }
        for n in range(3)
    ]
    (path := tmp_path / "zsre.json").write_text(json.dumps(records))
    [episode] = read_zsre(path, Zsre(edits=2))
    assert [turn.pair for turn in episode.turns] == [(r["src"], r["alt"]) for r in records[:2]]
    assert [(CATEGORIES[q.category], q.text, q.answer) for q in episode.questions[3:]] == [
        ("as written", "Who built tower 1?", "Ada 1"),
        ("rephrased", "Tower 1 is whose work?", "Ada 1"),
        ("unrelated", "who sang it", "Bo"),
    ]
