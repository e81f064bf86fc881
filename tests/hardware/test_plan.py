import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.hardware.programs import _params, collectives
from jaxmem.rollout.params import prepare

POD = Path(__file__).parents[2] / "experiments/pod_qwen3_4b.toml"


def planned(*arguments):
    command = [sys.executable, "-m", "jaxmem", "plan", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def pod(*changes):
    return jaxmem.override(jaxmem.Training(), changes, POD)


@pytest.mark.mesh
def test_the_papers_set_up_compiles_for_256_devices_and_only_the_update_crosses_data():
    result = planned(POD.with_stem("pod_qwen3_8b"), "--topology", "cpu:256")
    assert (result["method"], result["mesh"]) == ("compiled", {"data": 64, "model": 4})
    among = {
        name: {kind.split()[-1] for kind in program["collectives"]}
        for name, program in result["programs"].items()
    }
    assert among["read"] == among["answer"] == {"4"} and "64" in among["update"]
    assert result["bytes_per_device"] < 16e9  # a v5e's


@pytest.mark.libtpu
@pytest.mark.parametrize("topology", ["v5e:16x16", "v6e:16x16"])
def test_the_papers_set_up_fits_a_slice(topology):
    assert planned(POD, "--topology", topology)["fits"]


def test_an_estimate_counts_the_masters_and_says_what_to_change(capsys):
    alone = jaxmem.plan(pod("mesh.data=1", "mesh.model=1", "micro_batch=2"), device="h100")
    assert not alone["fits"] and alone["bytes_per_device"] > 16 * 4.02e9
    assert "Set micro_batch = 1." in alone["advice"]
    main(["plan", str(POD), "--device", "h100"])
    assert "Only an estimate" in (said := capsys.readouterr().out) and "It fits in 60.0 GB" in said


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["graft", "ridge"])
def test_a_calibration_has_its_real_shapes(rule, model, tokenizer, settings):
    agent = jaxmem.make_agent("weights", replace(settings, rule=rule))
    real = prepare(agent, model, tokenizer, jax.random.key(0)).rule
    shapes = _params(agent, jax.eval_shape(lambda: model)).rule
    assert jax.tree.all(jax.tree.map(lambda x, y: x.shape == y.shape, real, shapes))


def test_collectives_are_counted_in_any_notation():
    text = """
      %a = f32[2] all-reduce(%x), replica_groups={{0,1},{2,3}}, to_apply=%add
      %b = f32[2] all-reduce-start(%x), replica_groups=[64,2]<=[128]
      %c = f32[2] all-reduce-done(%b)
      %d = f32[8] all-gather(%all-reduce.1), replica_groups=[4,64]<=[64,4]T(1,0)
      %e = f32[8] all-gather(%x), replica_groups=mesh['axis_0'=64,'axis_1'=4] {'axis_0'}, dims={0}
    """
    assert collectives(text) == {"all-reduce among 2": 2, "all-gather among 64": 2}


@pytest.mark.parametrize(
    ("changes", "target", "cause"),
    [
        ((), {}, "either --topology or --device"),
        ((), {"device": "h10"}, "Did you mean 'h100'"),
        ((), {"topology": "h100"}, "For a GPU, use --device"),
        (("objective=sft",), {"device": "h100"}, "not for sft"),
        (("mesh.data=0",), {"device": "h100"}, "set mesh.data"),
        (("mesh.coordinator=here",), {"device": "h100"}, "mesh.coordinator must be auto, or"),
    ],
)
def test_a_mistake_is_named(changes, target, cause):
    with pytest.raises(jaxmem.InputError, match=cause):
        jaxmem.plan(pod(*changes), **target)
