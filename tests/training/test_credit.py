"""Each method against its paper's examples, and against a plain loop in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group

import jaxmem
from jaxmem.training.credit.base import ANSWERING, Group, MemoryTrace, assign
from jaxmem.training.credit.by_pair import ByPair
from jaxmem.training.credit.cot_flow import CotFlow
from jaxmem.training.credit.ctc import Ctc
from jaxmem.training.credit.fine_mem import FineMem, attribution
from jaxmem.training.credit.latent import Latent, irce
from jaxmem.training.credit.layout import by_kind, in_order
from jaxmem.training.credit.rlrr import Rlrr, hybrid_rewards, pure_rewards
from jaxmem.training.credit.shear import Shear, sinkhorn
from jaxmem.training.scoring import plackett_luce

SIZE, TOKENS, STEPS = 4, 12, 4
LENGTHS, TURNS = (12, 9, 3, 7), 3
SEEDS = pytest.mark.parametrize("seed", range(3))
credit_of = jax.jit(assign, static_argnums=0)
close = partial(np.testing.assert_allclose, atol=2e-4, rtol=2e-4)


def random_group(seed, rewards=(1, 0, 0.75, 0.25)):
    """Three steps of two tokens, and then an answer. The fourth step and third question pad."""
    rng = np.random.default_rng(seed)
    mask = np.arange(TOKENS) < np.array(LENGTHS)[:, None]
    steps = np.tile([0, 0, 1, 1, 2, 2] + [ANSWERING] * 6, (SIZE, 1))
    by_step, by_question = np.array([1, 1, 1, np.nan]), np.array([1, 1, np.nan])
    cited = rng.integers(3, size=(SIZE, 3, STEPS)) * (np.arange(STEPS) < TURNS)
    cited[0, 0] = 0
    memory = MemoryTrace(
        scores=rng.random((SIZE, 3)) * by_question,
        cited=cited * 1.0,
        formats=rng.random((SIZE, STEPS)) * by_step,
        chunks=rng.random((SIZE, STEPS)),
        size=rng.random(SIZE),
    )
    return Group(
        rewards=np.array(rewards, float),
        mask=mask,
        steps=steps,
        log_probs=-rng.random((SIZE, TOKENS)) * mask,
        progress=rng.uniform(-0.1, 0.1, (SIZE, STEPS)) * by_step,
        memory=memory,
        states=rng.normal(1, 1, (SIZE, TOKENS, 5)) * mask[..., None],
        last_states=rng.normal(1, 1, (SIZE, 3, 5)) * np.array([1, 1, 0])[:, None],
        ranking=rng.normal(size=SIZE),
        likelihood=-5 * rng.random(SIZE),
        thought=mask & (np.arange(TOKENS) < 8),
    )


def standard(values, floor=0):
    return (values - np.mean(values)) / (max(np.std(values, ddof=1), floor) + 1e-6)


def by_token(group, advantage):
    rows = [[advantage(i, k) if k < n else 0 for k in range(TOKENS)] for i, n in enumerate(LENGTHS)]
    return np.array(rows, float)


def test_with_no_method_it_is_plain_grpo():
    group = random_group(0)
    close(credit_of((), group).advantages, by_token(group, lambda i, k: standard(group.rewards)[i]))


@SEEDS
def test_by_pair_compares_the_tokens_of_pairs_and_leaves_those_between_them(seed):
    earned = np.random.default_rng(seed).random((SIZE, TOKENS))
    earned[:, 2::3] = np.nan
    group = random_group(seed)._replace(earned=earned)
    pool = [earned[i, k] for i, n in enumerate(LENGTHS) for k in range(n) if k % 3 != 2]

    def advantage(i, k):
        in_a_pair = (earned[i, k] - np.mean(pool)) / np.std(pool, ddof=1)
        return standard(group.rewards)[i] if k % 3 == 2 else in_a_pair

    close(credit_of((ByPair(),), group).advantages, by_token(group, advantage))


def test_the_worked_example_of_attribution():
    cited = jnp.array([[1.0, 0, 1], [0, 1, 0]])
    close(attribution(jnp.array([1.0, 0]), cited, jnp.ones(3, bool), 0.5), np.array([5, 2, 5]) / 24)


@SEEDS
def test_attribution_hands_out_the_mean_score_and_no_more(seed):
    trace = random_group(seed).memory
    earned = attribution(trace.scores[0], trace.cited[0], np.arange(STEPS) < TURNS, 0.3)
    assert earned[TURNS] == 0 and earned.sum() == pytest.approx(np.nanmean(trace.scores[0]), 1e-5)


@SEEDS
def test_fine_mem_equals_a_loop(seed):
    group = random_group(seed)
    trace, rewards = group.memory, np.zeros((SIZE, TURNS))
    for i, t in np.ndindex(rewards.shape):
        anchored = 0
        for score, cited in zip(trace.scores[i, :2], trace.cited[i], strict=False):
            anchored += score / 2 * (cited[t] / cited.sum() if cited.any() else 1 / TURNS)
        eara = 0.5 * trace.scores[i, :2].mean() / TURNS + 0.5 * anchored
        rewards[i, t] = eara + trace.formats[i, t] + trace.chunks[i, t] / 2
        rewards[i, t] += 0.05 * trace.scores[i, :2].mean() * (1 - trace.size[i])
    expected = by_token(
        group, lambda i, k: standard(rewards[:, k // 2] if k < 6 else group.rewards)[i]
    )
    close(credit_of((FineMem(),), group).advantages, expected)


def test_fine_mem_does_not_prefer_an_empty_memory_when_all_are_wrong():
    group = random_group(0, (0, 0, 0, 0))
    trace = group.memory
    wrong = trace._replace(
        scores=0 * trace.scores, chunks=0 * trace.chunks, formats=1 + 0 * trace.formats
    )
    assert np.ptp(wrong.size) > 0
    assert not credit_of((FineMem(),), group._replace(memory=wrong)).advantages.any()


@pytest.mark.parametrize("rewards", [(1, 0, 0.75, 0.25), (0.5, 0.51, 0.5, 0.49)])
def test_ctc_equals_a_loop_and_keeps_each_rollouts_mean(rewards):
    group = random_group(0, rewards)
    outcome, progress = standard(group.rewards, 0.1), group.progress[:, :TURNS]

    def advantage(i, k):
        return outcome[i] + (15 * (progress[i, k // 2] - progress[i].mean()) if k < 6 else 0)

    found = credit_of((Ctc(),), group).advantages
    close(found, by_token(group, advantage))
    close(found[0, :6].mean(), outcome[0])


def irce_loop(states):
    points = states / np.linalg.norm(states, axis=1, keepdims=True)
    weights = np.ones(len(points))
    for _ in range(6):
        centre = weights @ points
        d = np.array([np.linalg.norm(point - centre / np.linalg.norm(centre)) for point in points])
        exponents = -(d**2) / (2 * (d.std() + 1e-8) ** 2)
        weights = np.exp(exponents - exponents.max())
    return (d.max() - d) / (d.max() - d.min())


def test_the_worked_example_of_irce():
    close(irce(jnp.array([[1, 0], [1, 0.1], [1, -0.2], [0, 1]]), 5), [1, 0.9294, 0.8809, 0])


@SEEDS
def test_latent_equals_a_loop_whatever_the_scale_and_rotation(seed):
    group = random_group(seed, [np.nan] * SIZE)
    rewards = np.mean([irce_loop(group.last_states[:, j]) for j in range(2)], 0)
    moved = (
        group.last_states @ ortho_group.rvs(5, random_state=seed) * [[[1]], [[9]], [[0.1]], [[3]]]
    )
    for states in (group.last_states, moved):
        credit = credit_of((Latent(),), group._replace(last_states=states))
        close(credit.rewards, rewards)
        close(credit.advantages, by_token(group, lambda i, k: standard(rewards)[i]), atol=1e-3)


def test_irce_ties_a_pair_and_copies_and_follows_a_majority():
    a, b = np.random.default_rng(0).normal(size=(2, 64))
    for tied in ([a, b], [a, a, a], [a, a, b, b], [a, -a]):
        assert irce(jnp.array(tied), 5).tolist() == [0.5] * len(tied)
    close(irce(jnp.array([a, b, a]), 5), [1, 0, 1])


def entropic_cost(cost, eps):
    """From the plan itself, and not from the dual."""
    kernel, (n, m) = np.exp(-cost / eps), cost.shape
    v = np.ones(m)
    for _ in range(300):
        u = 1 / n / (kernel @ v)
        v = 1 / m / (kernel.T @ u)
    plan = u[:, None] * kernel * v
    return (plan * cost).sum() + eps * (plan * np.log(plan * n * m)).sum()


@SEEDS
def test_sinkhorn_is_within_its_bounds_of_the_exact_assignment(seed):
    cost, everything = cdist(*np.random.default_rng(seed).normal(size=(2, 8, 3))), np.ones(8, bool)
    exact = cost[linear_sum_assignment(cost)].mean()
    for eps in (0.02, 0.5):
        found = jax.jit(sinkhorn)(cost, everything, everything, eps, 500)
        assert exact <= found <= exact + eps * np.log(8) + 1e-5


@SEEDS
def test_shear_equals_a_loop(seed):
    group = random_group(seed)
    states = [group.states[i, :n] for i, n in enumerate(LENGTHS)]
    norm, right = np.linalg.norm(np.vstack(states), axis=1).mean(), group.rewards >= 0.5

    def spans(i):
        found = [range(min(4, LENGTHS[i]))]
        while found[-1].stop < LENGTHS[i]:
            found.append(range(found[-1].start + 3, min(found[-1].start + 7, LENGTHS[i])))
        return found

    def nearest(i, span):
        others = (states[j][s] for j in range(SIZE) if right[j] != right[i] for s in spans(j))
        return min(entropic_cost(cdist(states[i][span], other), 0.2 * norm) for other in others)

    def advantage(i, k):
        return standard(group.rewards)[i] * max(nearest(i, s) for s in spans(i) if k in s) / norm

    found = credit_of((Shear(4, 3, 0.2, 200),), group).advantages
    close(found, by_token(group, advantage))


def test_shear_with_one_outcome_is_plain_grpo():
    group = random_group(0, (1, 0.6, 0.75, 0.9))
    close(credit_of((Shear(4, 3, 0.2, 200),), group).advantages, credit_of((), group).advantages)


def test_shear_finds_a_planted_divergence():
    rng = np.random.default_rng(0)
    states = np.tile(rng.normal(size=(60, 16)), (2, 1, 1))
    states[1, 30:] = rng.normal(size=(30, 16))
    weights = jax.jit(Shear(10, 5).weights)(states, np.ones((2, 60), bool), ~np.eye(2, dtype=bool))
    assert weights[:, 30:].min() > 2 * weights[:, :20].max()


def test_shear_needs_less_memory_than_its_input_for_8_rollouts_of_1024_tokens():
    states = jax.ShapeDtypeStruct((8, 1024, 2560), jnp.float32)
    program = jax.jit(Shear().weights).lower(
        states, np.ones((8, 1024), bool), np.ones((8, 8), bool)
    )
    # All pairs of spans at once would be 3.7 GB.
    assert program.compile().memory_analysis().temp_size_in_bytes < 4 * states.size


def test_the_worked_example_of_rank_rewards():
    ranks = jnp.arange(1, 5)
    close(hybrid_rewards(0, ranks, 4, 0.1), [0.09951, 0.07616, 0.03215, 0], atol=1e-5, rtol=0)
    close(pure_rewards(ranks, 4), [1, 2 / 3, 1 / 3, 0])


@SEEDS
@pytest.mark.parametrize("kind", ["hybrid", "pure"])
def test_rlrr_equals_a_loop_under_any_increasing_map_of_the_ranker(seed, kind):
    group = random_group(seed, (1, 1, 1, 0) if seed else (0, 1, 0, 0))
    right = group.rewards > 0

    def worse(i):
        return not right[i], LENGTHS[i] // 8 * right[i], -group.ranking[i]

    rank = np.array([sorted(range(SIZE), key=worse).index(i) + 1 for i in range(SIZE)])
    rewards = right + 0.1 * np.tanh(4 / rank - 1) if kind == "hybrid" else (4 - rank) / 3
    gain = rewards - rewards.mean()
    expected = by_token(group, lambda i, k: max(gain[i], -1e-3) if right[i] else min(gain[i], 1e-3))
    for ranking in (group.ranking, np.exp(3 * group.ranking) - 7):
        found = credit_of((Rlrr(kind, length_step=8),), group._replace(ranking=ranking))
        close(found.advantages, expected, atol=1e-6)


def test_rlrr_shares_a_rank_among_equals_and_leaves_out_a_missing_reward():
    group = random_group(0, (1, 1, np.nan, 1))._replace(ranking=np.array([2.0, 2, 9, 1]))
    credit = credit_of((Rlrr("pure", length_step=99),), group)
    close(credit.rewards, [1, 1, np.nan, 0])
    close(credit.advantages[:, 0], [1 / 3, 1 / 3, 0, -1e-3])


def test_plackett_luce_is_the_chance_of_picking_in_that_order():
    scores, labels = np.array([0.3, 2.0, -1.0, 5.0]), np.array([2, 3, 1, np.nan])
    e = np.exp(scores)
    chance = e[1] / e[:3].sum() * e[0] / (e[0] + e[2])
    close(plackett_luce(jnp.array(scores), jnp.array(labels)), -np.log(chance) / 2)


@SEEDS
def test_the_flow_objective_equals_a_loop(seed):
    group = random_group(seed)
    gate = np.maximum(group.likelihood - group.likelihood.mean(), 0)

    def slope(i, k):
        length = min(LENGTHS[i], 8)
        return standard(group.likelihood)[i] + gate[i] * k / length if k < length else 0

    credit = credit_of((CotFlow(),), group)
    close(credit.advantages, by_token(group, slope))
    close(credit.likelihood_weight, gate)


def test_methods_compose_in_one_order_however_they_are_listed():
    changes = ["objective=grpo", "credit.methods=['shear', 'fine_mem', 'rlrr']"]
    changes += ["credit.shear.span=4", "credit.shear.stride=3"]
    rlrr, fine_mem, shear = jaxmem.override(jaxmem.Training(), changes).credit.chosen()
    assert (rlrr, fine_mem) == (Rlrr(), FineMem())
    group = random_group(0)
    plain, ranked, stepped, weighed = (
        credit_of(methods, group).advantages for methods in ((), (rlrr,), (fine_mem,), (shear,))
    )
    expected = np.where(group.steps == ANSWERING, ranked, stepped) * weighed / (plain + ~group.mask)
    close(credit_of((rlrr, fine_mem, shear), group).advantages, expected)


def test_tokens_go_into_one_row_and_back():
    rng, shapes = np.random.default_rng(0), {"extraction": (3, 2, 4), "answer": (2, 3)}
    chosen = {kind: rng.random(x) < 0.6 for kind, x in (shapes | {"action": (3, 1, 2)}).items()}
    values, count = {kind: np.zeros(x.shape) for kind, x in chosen.items()}, 0
    order = [(kind, step) for step in range(3) for kind in ("action", "extraction")]
    for kind, step in (*order, ("answer", ...)):
        for place in np.argwhere(chosen[kind][step]):
            values[kind][step][tuple(place)] = count = count + 1
    row = in_order(values, np)[in_order(chosen, np)]
    assert row.tolist() == list(range(1, count + 1))
    for kind, dealt in by_kind(jnp.array(row), chosen).items():
        close(dealt * chosen[kind], values[kind])
