"""The texts are model-written, and their people are invented."""

import zipfile

import pytest

import jaxmem
from jaxmem.data.dates import date_in, is_before, parse_day
from jaxmem.data.documents import passages

NOTE = """---
title: Marit Okoye
date: 2025-03-14
tags: [guest, vegan]
---
# Food
## Allergies
Cannot eat sesame, which she only found out about after the dinner at
Dario's last spring.
Seat: 4

[key]: under-the-mat

Run:

```sh
# stop it first

  ghctl stop
```
## Drinks
| Kind | Likes |
|---|---|
| tea | yes |
| gin | no | never |

# 2 April 2025
Left early.
"""
ABOUT = "Marit Okoye; tags: guest, vegan"


def read(path):
    [document] = jaxmem.read_file(path)
    return [passage[:2] for passage in passages(document.text)]


def test_a_passage_keeps_its_headings_front_matter_date_and_lines():
    allergies, day = f"{ABOUT} > Food > Allergies", "2025-03-14"
    assert list(passages(NOTE, "1999-01-01"))[1:] == [
        (
            "Cannot eat sesame, which she only found out about after the dinner at "
            "Dario's last spring.\nSeat: 4",
            allergies,
            day,
        ),
        ("[key]: under-the-mat", allergies, day),
        ("Run:\n```sh\n# stop it first\n\n  ghctl stop\n```", allergies, day),
        ("Kind: tea; Likes: yes", f"{ABOUT} > Food > Drinks", day),
        ("Kind: gin; Likes: no\n| gin | no | never |", f"{ABOUT} > Food > Drinks", day),
        ("Left early.", ABOUT, "2 April 2025"),
    ]


@pytest.mark.parametrize(
    "text", ["# Alone", "---\nnot: [yaml\n---\nBody", "---\nRule only", "| A | B |\n|-|-|", "#\nx"]
)
def test_no_word_of_an_odd_document_is_lost(text):
    found = " ".join(part for passage in passages(text) for part in passage)
    assert all(word.strip("[:") in found for word in text.split() if word.strip("#-|"))


EXPECTED = [("Call set_up twice.", "Café > Till"), ("Item: tea; Price: 2", "Café > Till")]


def test_html(tmp_path):
    html = (
        '<meta charset="windows-1252"><style>p {color: red}</style><h1>Café</h1><h2>Till</h2>'
        "<p>Call <b>set_up</b>\n twice.<img src='data:,x'></p><script>let x</script>"
        "<table><tr><td>Item</td><td>Price</td></tr><tr><td>tea</td><td>2</td></tr></table>"
    )
    (tmp_path / "a.html").write_bytes(html.encode("cp1252"))
    assert read(tmp_path / "a.html") == EXPECTED


def test_docx(tmp_path):
    def paragraph(text, style="Normal"):
        return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'

    def row(*cells):
        return f"<w:tr>{''.join(f'<w:tc>{paragraph(cell)}</w:tc>' for cell in cells)}</w:tr>"

    body = paragraph("Café", "Heading1") + paragraph("Till", "Heading2")
    body += f"{paragraph(EXPECTED[0][0])}<w:tbl>{row('Item', 'Price')}{row('tea', 2)}</w:tbl>"
    names = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as file:
        file.writestr(
            "word/document.xml", f"<w:document {names}><w:body>{body}</w:body></w:document>"
        )
    assert read(tmp_path / "a.docx") == EXPECTED


def write_pdf(path, drawn, trailer=""):
    path.write_text(
        "%PDF-1.4\n1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj\n"
        "2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj\n"
        "3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R"
        "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>> endobj\n"
        f"4 0 obj <</Length {len(drawn)}>> stream\n{drawn}\nendstream endobj\n"
        f"trailer <</Root 1 0 R{trailer}>>\n"
    )
    return path


def test_pdf(tmp_path):
    lines = "The boiler was serviced in March, and the warranty on it runs for", "six years."
    drawn = f"BT /F 12 Tf 50 700 Td ({lines[0]}) Tj 0 -14 Td ({lines[1]}) Tj ET"
    assert read(write_pdf(tmp_path / "a.pdf", drawn)) == [(" ".join(lines), "")]
    with pytest.raises(jaxmem.InputError, match=r"scan\.pdf has no text.*OCR"):
        read(write_pdf(tmp_path / "scan.pdf", "0 0 9 9 re f"))
    lock = f"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>"
    with pytest.raises(jaxmem.InputError, match=r"locked\.pdf is encrypted"):
        read(write_pdf(tmp_path / "locked.pdf", drawn, lock))


@pytest.mark.parametrize(
    ("name", "day"),
    [
        ("2025-03-14", "2025-03-14"),
        ("vet_20250314", "2025-03-14"),
        ("vet-14-March-2025", "2025-03-14"),
        ("14 de março de 2025", "2025-03-14"),
        ("14.03.2025", "2025-03-14"),
        ("04.03.2025", ""),
        ("budget 2025", ""),
        ("1700000000", ""),
    ],
)
def test_the_date_in_a_files_name(name, day):
    assert date_in(name) == day


def test_times_are_compared_as_exactly_as_both_are_known():
    assert is_before("2025-03-14T09:00", "14 March 2025, 3:00 PM")
    assert is_before("2025-03-14T09:00+02:00", "2025-03-14T08:00Z")
    assert not is_before("2025-03-14", "2025-03-14T09:00")
    assert not is_before("some day", "2025-03-14") and parse_day("March 2025") is None


def texts(document):
    return [passage.text for passage in passages(document)]


def test_notes_on_separate_lines_are_separate_passages_and_are_never_run_together():
    lines = [
        "camp for Maya, the deposit is 275, ask about a discount for siblings",
        "cabin with my brother Neil, who is bringing the canoe",
    ]
    assert texts("\n".join(lines)) == lines
    assert list(passages("\n".join(["summer", *lines]))) == [(x, "summer", "") for x in lines]
    listed = [f"- {line}" for line in lines * 2]
    for opening, indent in [("**Plans:**", ""), ("Plans", ""), ("- Plans", "  ")]:
        found = passages("\n".join([opening, *(indent + line for line in listed)]))
        assert list(found) == [(line, "Plans", "") for line in listed]


@pytest.mark.parametrize(
    "text",
    [
        "- eggs\n- oat milk\n- rice",
        "Name: Bo Larkin of Harbour Road\nPhone: 0113 496 0877, evenings",
        "1. turn off the valve under the sink\n2. open the tap in the bathroom",
        "- bedtime for Theo is at half past seven\n- he needs his sloth to fall asleep",
        "A narrow column of a page\nbreaks its sentences anywhere.",
    ],
)
def test_lines_that_need_each_other_stay_together(text):
    assert texts(text) == [text]


def test_a_date_at_the_top_dates_the_text_and_is_no_fact():
    assert list(passages("---\ndate: 2025-03-14\n---\nLeft.")) == [("Left.", "", "2025-03-14")]
    email = "From: Bo\nDate: Tue, 3 Mar 2026 14:05\n\nThe bus changes tomorrow."
    assert {str(parse_day(p.time)) for p in passages(email, "1999-01-01")} == {"2026-03-03"}
    for top in (
        "# Board meeting 3 March 2026",
        "## 2026-03-03 Roof",
        "# Roof\nCreated: 2026-03-03",
    ):
        assert [*passages(f"{top}\n\nAgreed.")][-1].time == "2026-03-03"
    assert [*passages("# Wedding on 3 May 2027\nBook a band.")][-1].time == ""
    assert {p.time for p in passages("Wedding: Bo\nDate: 3 May 2027")} == {""}


@pytest.mark.parametrize(
    ("text", "name", "heading"),
    [
        ("No sesame.", "Marit_Okoye", "Marit Okoye"),
        ("# Marit\nNo sesame.", "guest 4", "Marit"),
        ("---\ntitle: Marit\n---\nNo sesame.", "guest", "Marit"),
        ("No sesame.", "notes-2", ""),
        ("No sesame.", "2025-03-14", ""),
        ("Subject: Lunch\nFrom: Bo\n\nNo sesame.", "mail", "Lunch"),
    ],
)
def test_a_text_with_no_title_is_headed_by_its_subject_or_its_files_name(text, name, heading):
    assert [*passages(text, name=name)][-1][:2] == ("No sesame.", heading)


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<p>10<sup>3</sup> on the 1<sup>st</sup></p>", ["10^3 on the 1st"]),
        (
            "<ul><li><input type=checkbox checked>a</li><li><input type=checkbox>b</li></ul>",
            ["- [x] a\n- [ ] b"],
        ),
        (
            "<table><tr><th>Mon</th><td>9-17</td></tr><tr><th>Fri</th><td>shut</td></tr></table>",
            ["Mon; 9-17", "Fri; shut"],
        ),
        (
            "<table><tr><th>Who</th><th>Day</th></tr><tr><td rowspan=2>Bo</td><td>Mon</td></tr>"
            "<tr><td>Tue</td></tr><tr><td>Cy</td><td>Wed</td></tr></table>",
            ["Who: Bo; Day: Mon", "Who: Bo; Day: Tue", "Who: Cy; Day: Wed"],
        ),
    ],
)
def test_html_keeps_what_its_layout_says(html, expected, tmp_path):
    (tmp_path / "a.html").write_text(html)
    assert [text for text, _ in read(tmp_path / "a.html")] == expected
