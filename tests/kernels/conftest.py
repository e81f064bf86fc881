"""One suite for every back end. Each runs in its strictest interpreter, or on its own device."""

from pathlib import Path

import jax
import pytest

from jaxmem_kernels.choice import candidates, kernels_for


@pytest.fixture(params=["tpu", "gpu"])
def platform(request):
    if request.param == "gpu" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("Mosaic GPU's interpreter is public from jax 0.11.2")
    return request.param


@pytest.fixture
def kernels(platform, capfd):
    if any(name.startswith(platform) for name in candidates()):
        yield kernels_for(platform)
        return
    if jax.default_backend() != "cpu":
        pytest.skip("The interpreters are tested on a CPU")
    if platform == "tpu":
        from jax.experimental.pallas.tpu import InterpretParams as Checks
    else:
        from jax.experimental.pallas.mosaic_gpu import InterpretGPUParams as Checks
    # Memory starts as NaN, and a read out of bounds raises.
    yield type(kernels_for(platform))(interpret=Checks(detect_races=True))
    jax.effects_barrier()
    assert "RACE DETECTED" not in "".join(capfd.readouterr())  # before jax 0.12, only printed


@pytest.fixture(scope="session")
def h100():
    """A device to compile for, down to machine code, that need not be there."""
    from jax.experimental import topologies

    jax.devices()  # registers the plugin
    config = Path(__file__).with_name("h100.textproto").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])
