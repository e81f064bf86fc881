import pytest

from jaxmem.sampling.form import Option, make_form


@pytest.mark.parametrize(
    ("room", "pieces", "fits"),
    [
        (3, [" ", "1", "2"], True),
        (3, ["1", " ", " "], True),
        (1, ["9"], True),
        (3, [], False),
        (3, [" "], False),
        (3, [" ", " ", "9"], False),
        (2, [" ", "1", "2"], False),
    ],
)
def test_free_text_may_start_with_the_space_before_a_number_but_is_never_blank(
    room, pieces, fits, model, tokenizer
):
    form = make_form([[Option("Day:", room)]], tokenizer, model.config.vocab_size)
    at, allowed = form.start(None), []
    for token in [t for piece in ("Day:", *pieces, "\n") for t in tokenizer.encode(piece)]:
        allowed.append(bool(form.allowed(at)[token]))
        at = form.advance(at, token)
    assert all(allowed) == fits and form.finished(at)


def test_no_space_takes_up_the_only_token(model, tokenizer):
    form = make_form([[Option("", 1)]], tokenizer, model.config.vocab_size)
    assert not form.allowed(form.start(None))[tokenizer.encode(" ")[0]]
