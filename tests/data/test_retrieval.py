import pytest

from jaxmem.data.retrieval import Index

LINES = [
    "林晓梅的备用钥匙放在厨房。",
    "予備のカギは台所にあります。",
    "กุญแจสำรองอยู่ในห้องครัว",
    "여분의 열쇠는 부엌에 있어요.",
    "He\u0301le\u0300ne keeps bees.",
    "Søren rows in Łódź.",
    "Set MAX_UPLOAD_RETRIES to 7.",
    "Call refreshHTTPCache.",
    "Will repairs clocks.",
    "Maud runs IT.",
    "It will rain, and it will pour.",
    "[14 March 2025] Vet.",
    "चाबी रसोई में है।",
    "The Wi-Fi desk is on 07700 900123.",
]


@pytest.mark.parametrize(
    ("query", "line"),
    [
        ("钥匙在哪里？", 0),
        ("カギ", 1),
        ("กุญแจอยู่ที่ไหน", 2),
        ("열쇠가 어디?", 3),
        ("helene", 4),
        ("Hélène", 4),
        ("soren lodz", 5),
        ("How many retries?", 6),
        ("max_upload_retries", 6),
        ("http cache", 7),
        ("Who is Will?", 8),
        ("what does will do", 8),
        ("what is will's trade", 8),
        ("Who is in IT?", 9),
        ("Will it rain?", 10),
        ("What was on 2025-03-14?", 11),
        ("चाबी कहाँ", 12),
        ("かぎ", 1),
        ("what is will good at", 8),
        ("how do i reach it support", 9),
        ("wifi", 13),
        ("07700900123", 13),
    ],
)
def test_a_query_finds_its_line_first(query, line):
    assert Index(LINES).search(query, 1) == [LINES[line]]


def test_stop_words_alone_find_nothing():
    assert Index(LINES).search("What is the price of it?", 5) == []
