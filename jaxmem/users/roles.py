"""The prompts of both sides of a simulated dialogue, and of its judges."""

AS_AGENT = "You are the Agent in a conversation with the User. Reply in a sentence or two.\n"
AS_USER = (
    "You play the User, a real person who talks with the Agent. This is who you are:\n{profile}"
)
USER_STATE = """
Your goal now: {goal}
From 0 to 100, your anger is {anger}, your trust {trust} and your patience {patience}.
Your turn has seven lines, each a name, a colon and a value. First your private Thought. Then \
your Goal, which is "same", or "now" and a new one. Then how much your Anger, Trust and Patience \
change, from -10 to +10. Then what you Say, which is all that the Agent hears. Last Continue, yes \
or no."""
MALFORMED = "\nYour last try could not be used: {reason} Write exactly those lines."

WATCHING = """You are the Agent. You watch a shop's listings for the User, who is often away.
ASK if you lack their constraints (PENDING), and then SET_TRIGGER (IN_PROGRESS). When the Monitor \
wakes you, FOLLOW_UP if a listing meets every constraint, and KEEP_SILENT if not (IN_PROGRESS). \
COMPLETE if they buy (COMPLETED), and CANCEL if they give up (FAILED).
Write the lines Intent, Constraints, Check (compare any listing with each constraint), Action, \
Status, Trigger (none, watch ITEM or day N) and Say."""

CALLING = """You are the Agent, and have rung the User. Speak in a sentence or two.
Your role: {role}
Your task: {task}
Go through these steps in order:
{steps}
If you are asked:
{faq}
End the call when:
{end_conditions}"""

_HEARD = "Here is a conversation.\n\n{transcript}\n"
JUDGE_STEP = _HEARD + (
    "Did the Agent do the following, or rightly leave it out because the call had to end?\n"
    "{check}\nReply with yes or no alone."
)
JUDGE_MANNER = _HEARD + "{check} Reply with yes or no alone."
INTERACTION = (
    "Did the Agent sound like a person on the telephone?",
    "Did the Agent respond to what the User had just said?",
    "Did the Agent stay polite, however the User behaved?",
    "Was each of the Agent's turns short and clear?",
    "Did the Agent avoid repeating itself?",
)
RUBRICS = {
    "human": "Does the User's last turn sound like a real person, and not like an assistant?",
    "persona": "Does the User's last turn fit who the User is said to be?",
    "coherence": "Does the User's last turn follow from what was said before it?",
}

DRAFT_PROFILE = _HEARD + (
    "Describe the User in a few sentences, for an actor who will play them: who they are, what "
    "they want, and how they write."
)
EXPLAIN_DIFFERENCES = (
    "An actor played a person from this profile:\n{profile}\n\n{pairs}\n"
    "In a sentence or two, how does the actor differ from the real person?"
)
REVISE_PROFILE = (
    "An actor played a person from this profile:\n{profile}\n\nWhat went wrong: {differences}\n\n"
    "Write the profile again in a few sentences, so that the actor does better."
)
SAID_AND_PLAYED = "The real person said: {real}\nThe actor said: {played}\n"
