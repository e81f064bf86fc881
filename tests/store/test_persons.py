import pytest

from jaxmem.store.persons import other_person


@pytest.mark.parametrize(
    ("first", "third"),
    [
        ("Where do I live?", "Where does Noor live?"),
        ("What am I allergic to?", "What is Noor allergic to?"),
        ("What is my cat called?", "What is Noor's cat called?"),
        ("When did I move?", "When did Noor move?"),
    ],
)
def test_a_question_goes_from_one_person_to_the_other_and_back(first, third):
    assert (other_person(first, "Noor"), other_person(third, "Noor")) == (third, first)


@pytest.mark.parametrize("question", ["Tell me who won.", "Where is the I-95?", "Who is Noora?"])
def test_a_question_about_nobody_has_no_other_wording(question):
    assert other_person(question, "Noor") == ""
