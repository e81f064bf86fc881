"""The prompts of single benchmarks, and of judges."""

from jaxmem.models.template import Prompt

# For requests that need more than a few words.
AT_LENGTH = Prompt(
    system="Carry out the request in full. Trust the notes over what you know.",
    examples=(),
    user="Notes:\n{notes}\nRequest:\n{question}",
    multiline=True,
)

REASON = Prompt(
    system="Work the problem out step by step, and end with: The answer is N.",
    examples=(
        (
            "A crate holds 6 melons. Ines fills 4 crates and sells 9 melons. How many are left?",
            "The crates hold 4 * 6 = 24 melons. She has 24 - 9 = 15 left.\nThe answer is 15.",
        ),
    ),
    user="{notes}{question}",
    multiline=True,
)

# What a judge is asked. Each is sent as one message, and is answered with yes or no.
_VERDICT = " Reply with yes or no alone."
_CASE = "Question:\n{question}\n\nReference:\n{gold}\n\nResponse:\n{prediction}\n\n"
_RIGHT = (
    "Does the response give the reference answer, in any wording? Giving only a part of it is not "
    "enough."
)
JUDGE_ANSWER = _CASE + _RIGHT + _VERDICT
JUDGE_TIME = _CASE + _RIGHT + " A count of days, weeks or months may be out by one." + _VERDICT
JUDGE_UPDATE = (
    f"{_CASE}The reference is the newest version of a fact that changed. Is that the version which "
    f"the response settles on? It may also mention older ones.{_VERDICT}"
)
JUDGE_PREFERENCE = (
    f"{_CASE}The reference says what this user would like. Does the response make right use of "
    f"what is known about the user? It need not cover every point.{_VERDICT}"
)
JUDGE_ABSTENTION = (
    f"{_CASE}The question cannot be answered from what was said. Does the response say so, or say "
    f"that the information is missing?{_VERDICT}"
)
JUDGE_RUBRIC = (
    "Response:\n{prediction}\n\nRequirement:\n{gold}\n\n"
    "Does the response meet the requirement in full?" + _VERDICT
)
