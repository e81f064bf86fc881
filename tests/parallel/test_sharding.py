"""On 8 devices, with another episode on each, all is as it is on one."""

import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jaxmem
from jaxmem.batching import run_if
from jaxmem.envs.stream import stream_segments
from jaxmem.memory.rows import encode_pairs, make_lesson
from jaxmem.models.adapter import Adapter
from jaxmem.models.fast_weights import Site
from jaxmem.models.forward import forward
from jaxmem.models.mesh import MeshSettings, compiler_options, make_mesh
from jaxmem.models.parts import projections_of
from jaxmem.models.sharding import over_mesh, placed
from jaxmem.rollout.episode import rollout
from jaxmem.rollout.params import prepare
from jaxmem.sampling.sampler import Sampler
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Grpo
from jaxmem.training.credit.assigning import assign_all
from jaxmem.training.credit.settings import CotFlow, Ctc, FineMem, Latent, Rlrr, Shear
from jaxmem.training.gradient import deal, mean_gradient
from jaxmem.training.groups import sampling_with
from jaxmem.training.grpo_loss import GrpoConstants, as_rollouts, measure
from jaxmem_kernels import using
from jaxmem_kernels.tpu import Tpu
from tests.helpers import assert_close, random_delta, stack
from tests.training.test_credit import random_group

pytestmark = pytest.mark.mesh
KEY = jax.random.key(0)
REFERENCES = Path(__file__).parents[1] / "references"
PLACES = ("Lima", "Oslo", "Quito", "Bern", "Rome", "Accra", "Hanoi", "Cork")
GRPO = Grpo(meta_gradient="exact", remat=False)


def mesh_of(data, model):
    return make_mesh(MeshSettings(data, model))


def gradient_on(mesh, loss, fully_sharded=False):
    run = partial(mean_gradient, loss, 1, mesh=mesh, fully_sharded=fully_sharded)
    return jax.jit(run, compiler_options=compiler_options(mesh))


@pytest.mark.parametrize(
    ("family", "scan_layers"),
    [("qwen2", False), ("qwen3", True), ("qwen3_next", True), ("granite4", False), ("olmo2", True)],
)
def test_a_split_model_gives_the_logits_of_transformers(family, scan_layers):
    expected, mesh = load_file(REFERENCES / family / "expected.safetensors"), mesh_of(4, 2)
    model = jaxmem.load_model(REFERENCES / family, "float32", scan_layers=scan_layers, mesh=mesh)
    early = expected["positions"] < 64
    ids = np.tile(expected["tokens"][:64], (4, 1, 1))
    got = jax.jit(partial(over_mesh, jaxmem.logits, mesh))(model, ids)
    assert_close(got[-1, 0, expected["positions"][early]], expected["logits"][early])


def test_a_device_holds_its_share_and_heads_that_do_not_divide_are_whole(checkpoint):
    def shares(*shape, master=False):
        model = jaxmem.load_model(checkpoint, mesh=mesh_of(*shape), master=master)
        layer = model.runs[0].params.projections
        arrays = model.embedding, layer["down"].weight, layer["k"].weight, model.norm.scale
        return [x.size // x[...].addressable_shards[0].data.size for x in arrays]

    assert shares(4, 2) == [2, 2, 2, 1]
    assert shares(2, 4) == [4, 4, 1, 1]
    assert shares(4, 2, master=True) == [8, 8, 8, 1]


def test_a_device_caches_its_own_heads(model):
    def cached(model, tokens):
        return jnp.zeros(forward(model, tokens, {}).cache.runs[0].keys.shape[-3])

    heads = jax.eval_shape(
        partial(over_mesh, cached, mesh_of(4, 2)), model, jaxmem.Tokens.empty(4, 1, 5)
    )
    assert heads.shape == (4, model.config.kv_heads // 2)


def test_a_device_keeps_its_own_part_of_each_layers_input():
    model = jaxmem.load_model(REFERENCES / "qwen3", "float32", scan_layers=True)
    layers, width, time = model.config.layers, model.config.width, 7

    def kept(model, tokens):
        _, backward = jax.vjp(lambda m: forward(m, tokens, {}, remat=True).hidden, model)
        return [x for x in jax.tree.leaves(backward) if x.shape[:-1] == (layers, 1, time)]

    tokens = jaxmem.Tokens.empty(4, 1, time)
    [inputs] = jax.eval_shape(partial(over_mesh, kept, mesh_of(4, 2)), model, tokens)
    assert inputs.shape[-1] == width // 2


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_5", "olmo2"])
def test_the_gradients_of_biases_head_norms_and_an_adapter(family):
    model = jaxmem.load_model(REFERENCES / family, "float32", scan_layers=True)
    adapter, ids = Adapter("pissa", 2), np.arange(24).reshape(6, 1, 4)
    factors = adapter.init(model, KEY)
    names = [name for name in ("v", "down") if name in projections_of(model.config, 1)]
    delta = random_delta(model, 0, [Site(1, name) for name in names])

    def loss(remat, arrays, start, ids, key):
        merged = adapter.merged(arrays["model"], arrays["adapter"], start)
        hidden = forward(merged, jaxmem.Tokens(ids, ids >= 0), arrays["delta"], remat=remat).hidden
        return {"loss": (merged.unembed(hidden) ** 2).mean()}

    def gradient(mesh):
        arrays = placed({"model": model, "adapter": factors, "delta": delta}, mesh, master=True)
        run = gradient_on(mesh, partial(loss, bool(mesh)))
        return run(arrays, factors, deal(ids, 6, 1, mesh), KEY)

    assert_close(gradient(mesh_of(4, 2)), gradient(None))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next"])
def test_a_fully_sharded_gradient_when_only_some_rows_have_work(family):
    model = jaxmem.load_model(REFERENCES / family, "float32", scan_layers=True)
    ids = np.arange(32).reshape(8, 1, 4)

    def loss(arrays, reference, ids, key):
        def of(tokens):
            both = (arrays["model"], reference)
            now, then = (x.unembed(forward(x, tokens, {}, remat=True).hidden) for x in both)
            return (now * then).mean()

        return {"loss": run_if(ids[0, 0] % 3 == 0, of, jaxmem.Tokens(ids, ids >= 0))}

    def gradient(mesh):
        there = placed(model, mesh, master=True)
        return gradient_on(mesh, loss, True)({"model": there}, there, deal(ids, 8, 1, mesh), KEY)

    assert_close(gradient(mesh_of(4, 2)), gradient(None))


def test_a_fully_sharded_gradient_through_a_gated_write_that_only_some_rows_make(
    model, tokenizer, settings
):
    agent = jaxmem.make_agent("weights", replace(settings, rule="gated"))
    params, rule = prepare(agent, model, tokenizer, KEY), agent.reading.rule
    pairs = stack([encode_pairs(tokenizer, [("Where is Ada?", place)]) for place in PLACES[:4]])
    pairs = pairs.where(jnp.arange(4)[:, None] % 3 == 0)

    def loss(arrays, params, pairs, key):
        lesson = make_lesson(params.template, params.end, pairs)
        memory, _ = jaxmem.write_all(rule, arrays["model"], params.rule, lesson, 1)
        delta = jaxmem.open_gate(arrays["model"], memory.fast_weights, pairs.questions)
        return {"loss": (jaxmem.logits(arrays["model"], lesson.rows.tokens, delta) ** 2).mean()}

    def gradient(mesh):
        arrays, frozen = placed(({"model": model}, params._replace(model=None)), mesh, master=True)
        return gradient_on(mesh, loss, True)(arrays, frozen, deal(pairs, 4, 1, mesh), KEY)

    assert_close(gradient(mesh_of(4, 2)), gradient(None), 2e-3)


@pytest.fixture(scope="module")
def group(model, tokenizer, settings):
    changes = ["rule=sgd", "sgd.projections=['up', 'down']", "prompts.extract.reply=Done"]
    changes += ["context_budget=32", "context_spans=1", "sgd.epochs=1", "answering.max_tokens=2"]
    agent = sampling_with(
        jaxmem.make_agent("weights", jaxmem.override(settings, changes)), Sampler(0.7)
    )
    params = prepare(agent, model, tokenizer, KEY)
    texts = [tokenizer.encode(f"Ada lives in {place}\n") for place in PLACES]
    segments = stack([stream_segments([text], agent.reading.shape, 2)[0] for text in texts])
    return agent, params, segments, jax.random.split(KEY, 8)


def one_episode(agent, params, segment, key):
    state, trajectory = rollout(agent, params, segment, jaxmem.Tokens.batch([[40, 41]]), key)
    return state.memory.fast_weights, trajectory


def by(kernels):
    return using(Tpu(interpret=True) if kernels else "xla")


@pytest.fixture(scope="module")
def rollouts(group):
    """On a mesh, with the text of their compiled program."""
    agent, params, *episodes = group

    @cache
    def on(mesh, kernels):
        here = placed(params, mesh)
        with by(kernels):
            play = jax.jit(partial(over_mesh, partial(one_episode, agent), mesh))
            program = play.lower(here, *episodes).compile()
        return jax.device_get(program(here, *episodes)), program.as_text()

    return on


@pytest.fixture(scope="module")
def gradients(group, rollouts):
    """GRPO's for θ₀, and through the writes for θ₀ and for the rule's parameters."""
    agent, params, *_ = group
    (_, trajectories), rewards = rollouts(None, False)[0], jnp.arange(8.0).reshape(2, 4) ** 2
    rows = as_rollouts(GRPO, trajectories, rewards, jnp.ones(8))

    @cache
    def on(mesh, kernels):
        here = placed(params, mesh)
        arrays = placed({"model": params.model, "rule": params.rule}, mesh, master=True)
        settings = replace(GRPO, remat=bool(mesh) and not kernels)
        run = gradient_on(mesh, partial(measure, agent, settings), fully_sharded=True)
        with by(kernels):
            return run(
                arrays,
                GrpoConstants(BaseModel(here.model, None), here),
                deal(rows, 8, 1, mesh),
                KEY,
            )

    return on


@pytest.mark.parametrize("kernels", [False, True], ids=["xla", "kernels"])
@pytest.mark.parametrize("shape", [(8, 1), (4, 2), (2, 4)], ids="{0[0]}x{0[1]}".format)
def test_rollouts_and_gradients_equal_one_devices(rollouts, gradients, shape, kernels):
    (played, _), gradient = rollouts(None, False), gradients(None, False)
    assert len({b.tobytes() for b in next(iter(played[0].values())).b}) > 4
    assert all(optax.tree.norm(part) > 0 for part in gradient[0].values())
    assert_close(rollouts(mesh_of(*shape), kernels)[0], played, 2e-3)
    assert_close(gradients(mesh_of(*shape), kernels)[0], gradient[0], 2e-3)


def test_rollouts_exchange_nothing_across_data(rollouts):
    program = rollouts(mesh_of(4, 2), True)[1]
    assert set(re.findall(r"replica_groups=([^ ]+),", program)) == {"{{0,1},{2,3},{4,5},{6,7}}"}
    assert "collective-permute" not in program


def test_a_rollout_works_under_pmap(group, rollouts):
    agent, params, *episodes = group
    played = jax.pmap(partial(one_episode, agent), in_axes=(None, 0, 0))(params, *episodes)
    assert_close(played, rollouts(None, False)[0], 2e-3)


def test_each_method_of_credit_gives_on_a_mesh_what_it_gives_alone():
    groups = stack([random_group(seed) for seed in range(8)])
    for method in (FineMem(), Ctc(), Latent(), Shear(4, 3), Rlrr(), CotFlow()):
        on_one, on_mesh = (assign_all((method,), mesh, groups) for mesh in (None, mesh_of(4, 2)))
        assert len(on_mesh.advantages.sharding.device_set) == 8
        assert_close(on_mesh, on_one, 1e-3)


def test_a_mesh_that_is_too_large_is_refused():
    assert mesh_of(0, 2).shape == {"data": 4, "model": 2}
    with pytest.raises(jaxmem.InputError, match="4 × 4, but the devices here number 8"):
        mesh_of(4, 4)
