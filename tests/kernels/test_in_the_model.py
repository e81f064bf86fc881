"""The strict interpreters cannot be rematerialised, so these use Pallas's plain one."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from jaxmem.envs.stream import stream_segments
from jaxmem.memory.rows import encode_pairs, make_lesson
from jaxmem.rollout.episode import rollout
from jaxmem.rollout.params import prepare
from jaxmem_kernels import using
from jaxmem_kernels.choice import candidates, kernels_for
from jaxmem_kernels.tpu import Tpu
from tests.helpers import assert_close, dense, stack

KEY = jax.random.key(0)


@dataclass(eq=False)
class Watched:
    """This device's kernels, or the TPU's interpreted, with a note of which were called."""

    called: set = field(default_factory=set)

    def __getattr__(self, name):
        if name not in ("project", "accumulate"):
            raise AttributeError(name)
        self.called.add(name)
        return getattr(kernels_for(candidates()[-1]) or Tpu(interpret=True), name)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["sgd", "ridge"])
def test_a_rollout_and_a_meta_gradient_match_xla(rule, model, tokenizer, settings):
    changes = [f"rule={rule}", "sgd.projections=['up', 'down']", "prompts.extract.reply=Done"]
    agent = jaxmem.make_agent("weights", jaxmem.override(settings, changes))
    params = prepare(agent, model, tokenizer, KEY)
    texts = ("What is the city\n", "Who keeps the bees\n")
    shape, questions = agent.reading.shape, jaxmem.Tokens.batch([[40, 41]])
    segments = stack([stream_segments([tokenizer.encode(text)], shape, 2)[0] for text in texts])
    pairs = encode_pairs(tokenizer, [("Who rang?", "Ada"), ("Who sang?", "Bo")])
    lesson = make_lesson(params.template, params.end, pairs)

    def loss(rule_params):
        memory, _ = jaxmem.write_all(agent.reading.rule, model, rule_params, lesson, 1)
        return jaxmem.quiz(model, memory.fast_weights, lesson).loss

    def run():
        states, played = jax.vmap(partial(rollout, agent, params), (0, None, None))(
            segments, questions, KEY
        )
        assert played.steps.write.rows.any(1).all()
        answers, delta = played.answers.generation, dense(states.memory.fast_weights)
        return answers, delta, jax.jit(jax.grad(loss))(params.rule)

    with using(kernels := Watched()):
        got = run()
    assert kernels.called == {"project", "accumulate"}
    assert jnp.any(jax.tree.leaves(got[2])[0])
    assert_close(got, run(), 5e-3)


_SHARDED = """
import jax, numpy as np
from jax.sharding import PartitionSpec as P
from jaxmem_kernels import low_rank_projection, low_rank_update
from jaxmem_kernels.tpu import Tpu

rng = np.random.default_rng(0)
xs, w, a, b = (rng.normal(size=s).astype("f") for s in ((4, 3, 8), (8, 8), (8, 2), (2, 8)))

def episodes(how, xs, w, a, b):
    def one(x):
        g = jax.grad(lambda b: (low_rank_projection(x, w, a, b, implementation=how) ** 2).sum())(b)
        return low_rank_update(g, x, a, x, 0.1, implementation=how)
    return jax.vmap(one)(xs)

sharded = jax.shard_map(
    lambda *args: episodes(Tpu(interpret=True), *args),
    mesh=jax.sharding.Mesh(np.array(jax.devices()), ("data",)),
    in_specs=(P("data"), P(), P(), P()), out_specs=P("data"), check_vma=False,
)
assert len(jax.devices()) == 2
np.testing.assert_allclose(jax.jit(sharded)(xs, w, a, b), episodes("xla", xs, w, a, b), atol=1e-2)
"""


@pytest.mark.slow
def test_episodes_stay_apart_under_shard_map():
    two_devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", _SHARDED], env=os.environ | two_devices, check=True)
