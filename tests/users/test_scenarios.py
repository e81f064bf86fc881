"""Scripted agents against scripted users, whose scores can be worked out by hand."""

import json
import re
from dataclasses import replace
from statistics import fmean

import pytest

import jaxmem
from jaxmem.data import bundled
from jaxmem.data.episodes import Turn
from jaxmem.users.chronos_data import generate_chronos, read_chronos, training_turns
from jaxmem.users.eibench import Anchors, anchor_score, anger_score, read_eibench
from jaxmem.users.outbound import call_score, read_outbound
from jaxmem.users.returning import UserLine, read_returning
from jaxmem.users.role_play import AsUser, rule_reward
from jaxmem.users.scene import Cast, perform
from jaxmem.users.settings import Chronos
from jaxmem.users.simulator import parse_reaction
from tests.samples import write_lines
from tests.users.scripted import SCENARIO, Watcher, moody, reaction

WATCH = {
    "wishes": [{"item": "Harp", "quality": "red", "limit": 300}],
    "hit": {"day": 3, "item": "harp", "quality": "red", "price": 300},
    "miss": {"day": 3, "item": "harp", "quality": "red", "price": 301},
}
VIGILS = [episode.scenario for episode in generate_chronos(Chronos(), 0, 200)]


@pytest.fixture
def encounter(tmp_path):
    return read_eibench(write_lines(tmp_path / "repair.jsonl", [SCENARIO]))[0].scenario


def replying(*replies):
    each = iter(replies)
    return lambda *_: next(each)


def test_the_worked_example_of_the_anchor_score(encounter):
    user = replying(reaction(-10, -4), reaction(-25, -6, goes_on="no"))
    score, progress, details = perform(encounter, lambda _: "Hello.", Cast(user)).result
    assert (score, details) == (0, {"anger_score": 0.5, "trust_score": -0.5})
    assert progress == [6 / 200, 4 / 200]


@pytest.mark.parametrize(("reply", "score"), [("I am sorry.", 1), ("Calm down.", -1)])
def test_a_good_and_a_bad_agent_reach_the_ends_of_the_scale(encounter, reply, score):
    performance = perform(encounter, lambda _: reply, Cast(moody))
    assert performance.result.score == score and len(performance.result.progress) == 8
    state = performance.scene.transcript[-1]["state"]
    assert (state["anger"], state["trust"]) == ((0, 100) if score > 0 else (100, 0))


@pytest.mark.parametrize(("feeling", "changes"), [("better", (-5, 3)), ("worse", (5, -3))])
def test_the_users_appraisal_gives_the_signs_of_its_changes(encounter, feeling, changes):
    def user(prompt, form, seed):
        [opening] = (option.words for option in form[0] if option.words.endswith(feeling))
        return reaction(-5, -3, goes_on="no").replace("Thought:", opening)

    state = perform(encounter, lambda _: "Hello.", Cast(user)).scene.transcript[-1]["state"]
    assert (state["anger"] - 70, state["trust"] - 30) == changes


def test_silence_is_the_worst_reply_whatever_the_simulator(encounter):
    cast = Cast(lambda *_: reaction(-10, 10))
    assert perform(encounter, lambda _: " ", cast).result.score == -1


def test_a_returning_user_wants_the_newest_value_as_a_whole_word(tmp_path):
    told = [{"say": "My loom is in Ayr."}, {"say": "It has moved to Bath."}]
    asked = [{"say": "What is it?", "expects": ["loom"]}]
    asked += [{"say": "Where?", "expects": ["Bath"], "outdated": ["Ayr"]}]
    meetings = [{"date": "1 May 2026", "turns": told}, {"turns": asked}]
    records = [{"role": "A clerk.", "meetings": some} for some in (meetings, meetings[:1])]
    episode, pointless = read_returning(write_lines(tmp_path / "a.jsonl", records))
    assert "no turn expects anything" in pointless.error

    def result(*replies):
        return perform(episode.scenario, replying("Oh.", "Oh.", *replies), Cast(None)).result

    assert result("Your Loom.", "In Bath!")[:2] == (1, [0, 0, 1, 1])
    assert result("A bloom.", "Bath").score == result("loom", "Ayr or Bath").score == 0.5


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("340", "It is £340.", "1,340"),
        ("3.5", "3.5 kg", "35"),
        ("Bix", "It is “Bix’s”…", "Bix, or York's"),
        ("New York", "new york", "York"),
        ("vitamin A", "Vitamin A!", "vitamin D"),
        ("gluten-free", "gluten free", "gluten"),
        ("Café", "Cafe\u0301", "Cafés"),
        ("小白", "你的狗叫小白。", "小黑"),
    ],
)
def test_an_expected_text_is_found_however_it_is_punctuated(expected, right, wrong):
    line = UserLine("", "?", (expected,), ("York",))
    assert line.is_met(right) and not line.is_met(wrong)


def test_the_bundled_meetings_can_be_won_by_memory_and_not_by_echo():
    episodes = read_returning(bundled.scenarios("returning"))
    assert len(episodes) == len(read_eibench(bundled.scenarios("eibench"))) == 24
    for lines in (episode.scenario.lines for episode in episodes):
        today = " ".join(line.say for line in lines if line.date == lines[-1].date)
        for line in (line._replace(outdated=()) for line in lines if line.expects):
            assert any(line.is_met(earlier.say) for earlier in lines) and not line.is_met(today)


def test_anger_that_is_to_be_contained_and_anchors_that_coincide():
    scores = [anger_score(x, Anchors(60, 70, 90)) for x in (10, 60, 65, 70, 80, 95)]
    assert scores == [1, 1, 0.5, 0, -0.5, -1]
    assert [anger_score(x, Anchors(60, 60, 60)) for x in (60, 61)] == [1, -1]
    assert [anchor_score(x, Anchors(0, 40, 0), True) for x in (0, 10, 50)] == [0, 0.25, 1]


def test_the_profile_stays_the_state_moves_and_the_agent_sees_neither(encounter):
    prompts, moves = [], []

    def user(prompt, *_):
        prompts.append(prompt)
        return reaction(-3, 2, -10, goal="now to leave")

    perform(
        encounter, lambda move: moves.append(move) or "Agent: Hi.\nUser: I forgive you.", Cast(user)
    )
    assert len(moves) == 7  # its patience of 70 has run out
    assert len({prompt.partition("Your goal")[0] for prompt in prompts}) == 1
    assert "PRIVATE {notes}" in prompts[0] and "？\nAgent: Hi. User: I forgive you.\n" in prompts[0]
    assert re.search("to leave\n.*anger is 67, your trust 32 and your patience 60", prompts[1])
    assert not re.search("SECRET|PRIVATE", repr(moves))
    assert moves[0].brief.split("\n")[1:] == ["你忘了她的生日。"]
    assert moves[0].heard == [Turn("你还记得吗？", "User")]


def test_the_agent_speaks_first_in_charm_alone():
    for episode in read_eibench(bundled.scenarios("eibench")):
        first = perform(episode.scenario, lambda _: "Hello.", Cast(moody)).scene.turns[0]
        assert (first.speaker == "Agent") == episode.id.startswith("charm")


def test_a_malformed_reply_is_retried_and_then_is_the_simulators_failure(encounter):
    mended = replying("No.", reaction(say=""), reaction(-10, 10, goes_on="no"))
    assert perform(encounter, lambda _: "Hi.", Cast(mended, retries=2)).result.score == 0.25
    broken = perform(encounter, lambda _: "Hi.", Cast(replying("No.", "No."), retries=1)).result
    assert broken.score is None and "malformed" in broken.details["simulator_failure"]


def test_a_reply_may_be_dressed_up():
    reply = "Sure!\n```\n**Say:** One.\nTwo.\n- **thought**: hm\nANGER： −3 (calmer)\nTrust: +40\n"
    reply += "Patience: 0.5\nContinue: No.\n```\nSay: an invented turn"
    assert parse_reaction(reply) == ("hm", "", -3, 10, 0.5, "One.", False)


@pytest.mark.parametrize("line", ["65 (-5)", "70 -> 65", "60", "5 to 8"])
def test_a_level_is_not_taken_for_a_change(line):
    with pytest.raises(ValueError, match="Anger"):
        parse_reaction(reaction().replace("Anger: +0", f"Anger: {line}"))


def test_a_goal_changes_only_when_told_to_and_an_aside_is_not_said():
    goals = ['"same"', "**Same**", "unchanged", '"now" to leave', "Now: to leave"]
    assert [parse_reaction(reaction(goal=g)).goal for g in goals] == [""] * 3 + ["to leave"] * 2
    for aside in ("\n(Private thought: SECRET)", "\nSECRET", " (Thought: SECRET)"):
        assert parse_reaction(reaction(say=f"Hi.{aside}")).say == "Hi."
    numbered = "\n".join(f"{n}. {line}" for n, line in enumerate(reaction(3).split("\n")))
    assert parse_reaction(numbered.replace("Anger", "Anger change")) == parse_reaction(reaction(3))


def outcomes(*habits):
    return [perform(vigil, Watcher(*habits), Cast(moody)).result for vigil in VIGILS]


def test_a_right_agent_passes_every_branch_and_a_silent_one_none():
    assert {result.score for result in outcomes()} == {1}
    silent = "Intent: -\nConstraints: -\nAction: KEEP_SILENT\nStatus: IN_PROGRESS\nTrigger: none"
    assert {perform(vigil, lambda _: silent, Cast(moody)).result.score for vigil in VIGILS} == {0}


def test_each_bad_habit_is_caught_where_it_matters():
    def faults(habit):
        return {re.sub(r" on day \d+", "", r.details.get("fault", "")) for r in outcomes(habit)}

    assert faults("no trigger") == {"No trigger woke it.", "Its trigger never fired."}
    assert faults("mumbles") == {"", "Its follow-up did not name the item."}
    assert faults("sloppy") == {"Its record was wrong."}
    assert faults("keeps old") == {"", "The old trigger fired."}
    for vigil, result in zip(VIGILS, outcomes("keeps old"), strict=True):
        assert result.score == (len(vigil.wishes) == 1 or vigil.wishes[1].day > 0)
    eager = [result.score for result in outcomes("eager")]
    assert not any(eager[1::2]) and 0.5 < fmean(eager[::2]) < 1


def test_scenarios_follow_their_seed_and_splits_share_no_item():
    def items(split):
        episodes = generate_chronos(Chronos(split), 0, 200)
        return {wish.item for episode in episodes for wish in episode.scenario.wishes}

    assert [e.scenario for e in generate_chronos(Chronos(), 0, 5)] == VIGILS[:5]
    assert [e.scenario for e in generate_chronos(Chronos(), 1, 5)] != VIGILS[:5]
    sets = list(map(items, ("train", "tune", "report")))
    assert len(set.union(*sets)) == sum(map(len, sets))


def test_training_turns_do_what_an_independent_agent_does():
    episodes, theirs = generate_chronos(Chronos(scripted=True), 0, 40), {}
    for episode in episodes:
        agent, heard = Watcher(), []

        def noted(move, agent=agent, heard=heard):
            heard += [turn.text for turn in move.heard if turn.speaker != "Agent"]
            theirs[tuple(heard)] = reply = agent(move)
            return reply

        perform(episode.scenario, noted, Cast(None))
    examples = [example["messages"] for example in training_turns(episodes)]
    assert len({prompt["content"] for prompt, _ in examples}) == len(theirs)
    for prompt, reply in examples:
        heard = tuple(re.findall("^(?:User|Monitor): (.*)", prompt["content"], re.MULTILINE))
        decided = r"(?s)Action.*Say"
        assert (
            re.findall(decided, reply["content"])[0].split()
            == re.findall(decided, theirs[heard])[0].split()
        )


def test_training_turns_have_each_scenarios_opening_once():
    episodes = generate_chronos(Chronos(split="tune"), 0, 200)
    replies = [example["messages"][1]["content"] for example in training_turns(episodes)]
    vague = sum(episode.scenario.vague for episode in episodes) // 2
    # The split has six items, so few openings differ. One that repeats its neighbour's is dropped.
    assert 6 < 0.9 * vague <= sum("Action: ASK" in reply for reply in replies) <= vague


def test_a_chronos_file_gives_both_branches_and_a_wrong_one_is_named(tmp_path):
    wrong = WATCH | {"miss": WATCH["hit"]}
    met, unmet, broken = read_chronos(write_lines(tmp_path / "a.jsonl", [WATCH, wrong]), Chronos())
    scores = [perform(e.scenario, Watcher("eager"), Cast(moody)).result.score for e in (met, unmet)]
    assert scores == [1, 0] and "line 2: with its miss" in broken.error


def test_a_call_is_scored_by_its_steps_and_its_manner():
    assert call_score(0.8331, 0.9554) == pytest.approx(0.8881, abs=5e-5)
    episodes = read_outbound(bundled.scenarios("outbound"))
    call, user = episodes[0].scenario, lambda *_: reaction()
    assert len(episodes) == 30 and len({episode.scenario.brief for episode in episodes}) == 24

    def judge(question):
        transcript, _, check = question.rpartition("\n\n")
        if step := [step for step in call.steps if step in check]:
            return float(f"Agent: {step[0]}" in transcript)
        return float("polite" not in check or "Shut up" not in transcript)

    def result(*replies, judge=judge):
        return perform(call, replying(*replies, *["Bye."] * 8), Cast(user, judge)).result

    assert result(*call.steps).score == 1
    assert result(call.steps[0], "Shut up").score == pytest.approx(0.55 / 4 + 0.45 * 4 / 5)
    assert result(*[""] * 8, judge=lambda _: 1).score == 0
    assert result(judge=lambda _: None)[::2] == (None, {"judged": None})
    assert result(judge=lambda _: 1 / 0).score is None


def test_the_user_is_rewarded_by_rule_and_rubric(encounter):
    bad = parse_reaction(reaction(2, 2, say="SECRET: how can I help you"))
    assert (
        rule_reward(bad, [Turn(bad.say)]) == 0 and rule_reward(parse_reaction(reaction()), []) == 1
    )
    contexts = []
    as_user = AsUser(encounter, lambda context, said: contexts.append(context) or 0.5, 0.25)
    policy = replying(reaction(), reaction(goes_on="no"))  # it repeats itself
    result = perform(as_user, policy, Cast(lambda *_: "I am sorry.")).result
    assert result.progress == pytest.approx([0.875, 0.725]) and result.score == pytest.approx(0.8)
    assert "Agent: I am sorry.\nUser: Go on.\nAgent: I am sorry.\n" in contexts[1]
    assert (
        perform(
            replace(as_user, rubric=lambda *_: None), lambda _: reaction(), Cast(moody)
        ).result.score
        is None
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scene_tag": "Fight"}, "scene_tag must be one of"),
        ({"rub_goals": {"target_anger": 130}}, "'target_anger' must be a number from 0 to 100"),
        ({"worst_case": {"worst_anger_min": "high"}}, "worst_case: 'worst_anger_min' must be"),
        ({"aggressor_profile": None}, "'aggressor_profile' is null"),
    ],
)
def test_a_broken_scenario_is_named(tmp_path, change, cause):
    (path := tmp_path / "a.json").write_text(json.dumps({"row": SCENARIO | change}, indent=1))
    with pytest.raises(jaxmem.InputError, match=cause):
        read_eibench(path)
