import gc
import os
import threading
import warnings
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import hypothesis
import jax
import pytest

import jaxmem
from jaxmem.data.hub import DEFAULT_MODEL, checkpoint_folder
from tests import tiny

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")
# The tests' time goes on compiling. In parallel runs they compile without optimising, and share
# what they compile with each other, with the processes that they start, and with later runs.
if "PYTEST_XDIST_WORKER" in os.environ:
    flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if jax.__version_info__ < (0, 11):  # the older emitters compile three times as fast
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    for name, value in {
        "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".pytest_cache/compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_traceback_in_locations_limit": 0,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    gc.set_threshold(100_000, 20, 100)  # tracing makes many objects, and few cycles
# Compare at float32's precision on any device.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Neighbours trace the same programs, so they run in one process."""
    for item in items:
        together = item.path if item.get_closest_marker("slow") else item.path.parent
        item.add_marker(pytest.mark.xdist_group(f"{together.parent.name}-{together.stem}"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXMEM_CACHE", str(tmp_path_factory.mktemp("cache")))
        # No test downloads a data set, so each source is refused as if it were unreachable.
        patch.setattr("jaxmem.evaluation.benchmarks.fetch", _unreachable)
        yield


@pytest.fixture(autouse=True)
def _room_to_compile():
    """Each compiled program maps memory. Linux allows 65,530 maps, and past that XLA crashes."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


def _unreachable(source, report):
    raise jaxmem.InputError(f"Get {source.name} from {source.url}.")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A checkpoint with Gated DeltaNet layers."""
    return tiny.write_checkpoint(tmp_path_factory.mktemp("hybrid"), tiny.HYBRID)


@pytest.fixture(scope="session")
def model(checkpoint):
    return jaxmem.load_model(checkpoint, "float32", scan_layers=True)


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return jaxmem.load_tokenizer(checkpoint)


@pytest.fixture(scope="session")
def settings():
    return jaxmem.override(jaxmem.Settings(), tiny.SETTINGS)


@pytest.fixture
def locomo(tmp_path):
    return tiny.write_locomo(tmp_path / "locomo.json")


@pytest.fixture(scope="session")
def public_data():
    """The folder that JAXMEM_DATA names, with benchmark files that we may not redistribute."""
    folder = Path(os.environ.get("JAXMEM_DATA", "")) / "locomo"
    if "JAXMEM_DATA" not in os.environ or not folder.is_dir():
        pytest.skip("JAXMEM_DATA does not name a folder of public data")
    return folder.parent


@pytest.fixture(scope="session")
def real_model():
    """The smallest SmolLM2 that the hub will give. With neither, the test fails."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        checkpoint_folder(name, weights=True)
    except jaxmem.InputError as error:
        warnings.warn(f"Testing on {DEFAULT_MODEL}. {error}", stacklevel=1)
        return DEFAULT_MODEL
    return name


@pytest.fixture(scope="session")
def referenced_model(real_model):
    """The real model that has committed references."""
    if real_model == DEFAULT_MODEL:
        pytest.skip("SmolLM2-135M-Instruct cannot be downloaded")
    return real_model


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMEM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def serve():
    """Starts a server on loopback. `reply(request)` gives a status, headers and a body."""
    servers = []

    def start(reply):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, body = reply(self)
                with suppress(OSError):
                    self.send_response(status)
                    for name, value in ({"Content-Length": len(body)} | headers).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
