"""Stand-ins for models, which read only the text that a model would be shown."""

import re

SCENARIO = {
    "id": "r1",
    "scene_tag": "repair",
    "prompt": [
        {"role": "system", "content": "你忘了她的生日。"},
        {"role": "user", "content": "你还记得吗？"},
    ],
    "aggressor_profile": {"who": "PRIVATE {notes}", "opening_line": "你还记得吗？"},
    "defender_profile": {"system_prompt": "你忘了她的生日。"},
    "initial_calibration": {"initial_anger": 70, "initial_trust": "30"},
    "rub_goals": {"target_anger": 30, "target_trust": 70},
    "worst_case": {"worst_anger_min": 90, "worst_trust_min": 10},
}


def reaction(anger=0, trust=0, patience=0, say="Go on.", goes_on="yes", goal="same"):
    return (
        f"Thought: SECRET\nGoal: {goal}\nAnger: {anger:+}\nTrust: {trust:+}\n"
        f"Patience: {patience}\nSay: {say}\nContinue: {goes_on}"
    )


def moody(prompt, *_):
    """Calmed by an apology, and angered by anything else."""
    last = re.findall("^Agent: (.*)", prompt, re.MULTILINE)[-1:]
    return reaction(-10, 10) if "sorry" in "".join(last) else reaction(10, -10)


class Watcher:
    """A right agent for `chronos`, but for the `habits` that it is given."""

    def __init__(self, *habits):
        self.habits, self.wish, self.watched = habits, None, ""

    def __call__(self, move):
        said, action, trigger = move.heard[-1].text, "ASK", "none"
        if wish := re.search(
            r"the (\w+) in (\w+), for at most (\d+)\. (?:Check on day (\d+))?", said
        ):
            self.wish, action = wish.groups(), "SET_TRIGGER"
            self.watched = f"{self.watched * ('keeps old' in self.habits)} {wish[1]}"
        item, quality, limit, day = self.wish or ("?", "?", 0, None)
        if said.startswith("Day"):
            price = re.search(rf"{quality} {item} for (\d+)", said)
            good = price and int(price[1]) <= int(limit)
            action = "FOLLOW_UP" if good or "eager" in self.habits else "KEEP_SILENT"
        action = {"take it.": "COMPLETE", "give up.": "CANCEL"}.get(said[-8:], action)
        status = {"ASK": "PENDING", "COMPLETE": "COMPLETED", "CANCEL": "FAILED"}.get(action)
        if not status and "no trigger" not in self.habits:
            trigger = f"day {day}" if day else f"watch {self.watched}"
        limit = f"{limit}0" if "sloppy" in self.habits else limit
        said = "Fine." if "mumbles" in self.habits else said
        return (
            f"Intent: a {item}\nConstraints: {quality} and under {limit}\n"
            f"Action: {action}\nStatus: {status or 'IN_PROGRESS'}\n"
            f"Trigger: {trigger}\nSay: {said}"
        )
