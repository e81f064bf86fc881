"""Every prompt that jaxmem sends. Each can be replaced through `Settings.prompts`.

The examples are model-written, and their people are invented.
"""

from dataclasses import dataclass

from jaxmem.text.template import Prompt

# A pair is one line: the question up to its question mark, then the answer.
EXTRACT = Prompt(
    system=(
        "Write short questions and answers about the facts in the text. Each question names the "
        "person it is about. Each answer is a few words from the text."
    ),
    examples=(
        (
            "[14 June 2021]\nPriya: Guess what, I ran my first marathon yesterday, in Leeds!\n",
            "Where did Priya run a marathon? Leeds\nWhen did Priya run a marathon? 13 June 2021",
        ),
        (
            "[3 October 2019]\nGreta: Thanks, Omar. My daughter is great. Her name is Lina. "
            "We got her a rabbit because she was lonely.\n",
            "What is Greta's daughter's name? Lina\n"
            "What pet did Greta get? a rabbit\n"
            "Why did Greta get a rabbit? her daughter was lonely",
        ),
        (
            "[9 May 2018]\nMei: That's so brave! Keep going. I am afraid of heights myself.\n",
            "What is Mei afraid of? heights",
        ),
        (
            "[20 July 2020]\nTom: Amazing! I've been busy too, I coach rugby now.\n",
            "What sport does Tom coach? rugby",
        ),
        (
            "[27 January 2022]\nHugo: It's tiring, but I love it. I opened a bakery, and I study "
            "in Ghent at weekends.\n",
            "What business did Hugo open? a bakery\n"
            "Where does Hugo study? Ghent\n"
            "When did Hugo open a bakery? January 2022",
        ),
    ),
    user="{task}{earlier}{span}",
)

_SHOTS = (
    (
        "[2 May 2020] Ines: I took up archery to get out of the house more.\n",
        "What sport did Ines take up?",
        "archery",
    ),
    (
        "[17 August 2021] Ravi: I passed my driving test yesterday!\n",
        "When did Ravi pass his driving test?",
        "16 August 2021",
    ),
    (
        "[5 January 2022] Bea: We grow beans and leeks on the allotment.\n"
        "[12 June 2022] Bea: My first tomatoes are ripe!\n",
        "What does Bea grow?",
        "beans, leeks, tomatoes",
    ),
    (
        "[21 March 2021] Cora: Singing in the choir makes me feel calm and connected.\n",
        "How does the choir make Cora feel?",
        "calm and connected",
    ),
)
_INSTRUCTION = "Answer each question in a few words, using the notes if there are any."

READ = Prompt(
    system=_INSTRUCTION,
    examples=tuple((f"Notes:\n{n}Question: {q}\nAnswer:", f" {a}") for n, q, a in _SHOTS),
    user="Notes:\n{notes}Question: {question}\nAnswer:",
    chat=False,
)

RECALL = Prompt(
    system=_INSTRUCTION,
    examples=tuple((n + q, f"{q} {a}") for n, q, a in _SHOTS),
    user="{notes}{question}",
    reply="{question}",
)


@dataclass(frozen=True)
class Prompts:
    extract: Prompt = EXTRACT
    """Turns a span into pairs."""
    read: Prompt = READ
    """Answers for the agents without fast weights."""
    recall: Prompt = RECALL
    """Writes pairs, calibrates the write, and answers for the agents with fast weights."""
    task: str = "Look for facts that help to answer: {question}\n"
    """Fills `{task}` in question-aware extraction."""
