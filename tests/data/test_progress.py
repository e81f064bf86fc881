import time

from jaxmem.data.progress import show_progress


def test_a_log_has_every_stage_and_a_count_every_few_seconds(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with show_progress() as report:
        for now in range(8):
            report("judging", now, 8)
        report("saving", 0, 1)
    assert capsys.readouterr().err.splitlines() == [
        "[    0 s] judging 0/8",
        "[    5 s] judging 5/8",
        "[    7 s] saving",
    ]
