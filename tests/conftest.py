import functools
import itertools
import os
import re
import signal
import threading
from pathlib import Path

import pytest
from generated import mtp_models, tiny_models, tiny_projectors
from helpers import EMBEDDING_MODEL, LANGUAGE_MODEL, RERANK_MODEL, WINDOWS, Worker, gpus, run
from hypothesis import HealthCheck, settings
from stand_in_hub import Hub

import llamapy
from llamapy._util import host

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the tests' own processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    # The other worker has the other core. Tests of the engine's threads ask for n_threads themselves.
    host._machine_cores = lambda _allowed: 1

REAL_MODELS = {"smol", "smol_q8", "minilm", "cross_encoder", "smolvlm"}
# The tests that an operating system can change, which are all that the Windows lane runs.
ON_WINDOWS = [
    "api/test_lifetimes.py",
    "api/test_model.py",
    "api/test_sequence.py",
    "cli/*.py",
    "loading/test_headers.py",
    "loading/test_hub.py",
    "loading/test_quantize.py",
    "loading/test_workers.py",
    "loop/cache/test_disk.py",
    "loop/cache/test_flush.py",
    "loop/test_concurrency.py",
    "safe/test_attention.py",
    "safe/test_handles.py",
    "safe/test_native.py",
    "safe/threads/*.py",
    "server/test_bounds.py",
    "server/test_config.py",
    "server/test_processes.py",
    "server/test_routes.py",
    "test_systems.py",
    "util/*.py",
]


def pytest_ignore_collect(collection_path):
    if WINDOWS and collection_path.is_file() and not any(map(collection_path.match, ON_WINDOWS)):
        return True
    return None


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-lane", action="store_true", help="need two GPUs, and run the tests marked on_gpus"
    )
    parser.addoption("--before-release", action="store_true", help="run the tests marked before_release")


def has_real_model(item):
    return bool(REAL_MODELS & {*item.fixturenames, *re.findall(r"\w+", item.name)})  # a parameter may name it


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if has_real_model(item) and not item.get_closest_marker("each_engine"):
            item.add_marker("one_engine")
    if config.getoption("--gpu-lane") and len(gpus()) < 2:
        raise pytest.UsageError("--gpu-lane needs two GPUs; see scripts/test")

    def is_in_lane(item):
        marks = {mark.name for mark in item.iter_markers()}
        if config.getoption("--gpu-lane"):
            return "on_gpus" in marks and "cpu_only" not in marks and not has_real_model(item)
        return ("before_release" in marks) == config.getoption("--before-release")

    config.hook.pytest_deselected(items=[item for item in items if not is_in_lane(item)])
    items[:] = filter(is_in_lane, items)


@pytest.fixture
def own_core():
    """Keeps the processes that a test starts off the other worker's core, where their threads would spin."""
    if "PYTEST_XDIST_WORKER" not in os.environ or not hasattr(os, "sched_setaffinity"):
        yield
        return
    cpus, number = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    os.sched_setaffinity(0, cpus[number % len(cpus) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])])
    yield
    os.sched_setaffinity(0, cpus)


@pytest.fixture(scope="session")
def two_gpus():
    return gpus()[:2] if len(gpus()) > 1 else pytest.skip("this needs two GPUs: scripts/test vulkan")


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """Writes a tiny model, once for each set of arguments."""
    folder, numbers = tmp_path_factory.mktemp("models"), itertools.count()

    @functools.cache
    def write(*arguments, **options):
        return tiny_models.write(folder / f"tiny{next(numbers)}.gguf", *arguments, **options)

    return write


@pytest.fixture(scope="session")
def mtp_file(tmp_path_factory):
    """Writes a tiny hybrid model with a layer for multi-token prediction, or either part of it."""
    return functools.cache(
        lambda mtp="inside": mtp_models.write(tmp_path_factory.mktemp("mtp") / "m.gguf", mtp)
    )


@pytest.fixture(scope="session")
def seeing_files(tmp_path_factory):
    """Writes a tiny model and its projector, once for each set of arguments."""

    @functools.cache
    def write(*arguments, **options):
        return tiny_projectors.write_pair(tmp_path_factory.mktemp("seeing"), *arguments, **options)

    return write


@pytest.fixture(scope="session")
def seeing(seeing_files):
    """Loads such a pair afresh."""

    def load(kind="idefics3", architecture=None, load=None, **options):
        path, projector = seeing_files(kind, architecture, **options)
        return llamapy.Model(path, mmproj=projector, **load or {})

    return load


@pytest.fixture(scope="session")
def path(tiny_file):
    return tiny_file()


@pytest.fixture
def model(path):
    with llamapy.Model(path) as model:
        yield model


@pytest.fixture
def context(model):
    with model.context() as context:
        yield context


@pytest.fixture(scope="session")
def reciting(tiny_file):
    """A context over a model that always replies with these pieces."""
    return lambda *script, **options: llamapy.Model(tiny_file(script=script, **options)).context()


@pytest.fixture(scope="session")
def adapter_paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [tiny_models.write_adapter(folder / f"lora{seed}.gguf", seed) for seed in (1, 2)]


@pytest.fixture(scope="session")
def smol():
    return llamapy.Model.from_pretrained(LANGUAGE_MODEL, "f16", progress=False)


@pytest.fixture(scope="session")
def smol_q8():
    return llamapy.Model.from_pretrained(LANGUAGE_MODEL, "q8_0", progress=False)


@pytest.fixture(scope="session")
def minilm():
    return llamapy.Model.from_pretrained(EMBEDDING_MODEL, progress=False)


@pytest.fixture(scope="session")
def cross_encoder():
    return llamapy.Model.from_pretrained(RERANK_MODEL, progress=False)


@pytest.fixture(scope="session")
def rpc():
    if "RPC" not in llamapy.engine().backends:
        pytest.skip("this engine has no RPC backend")


@pytest.fixture
def start_worker(rpc):
    started = []

    def start(*arguments, **options):
        started.append(Worker(*arguments, **options))
        return started[-1]

    yield start
    for worker in started:
        worker.stop()


@pytest.fixture(scope="session")
def other_python():
    """A Python with llamapy on the other engine. scripts/test provides it."""
    return os.environ.get("LLAMAPY_TEST_OTHER_PYTHON") or pytest.skip("LLAMAPY_TEST_OTHER_PYTHON is not set")


@pytest.fixture(scope="session")
def with_memory(tmp_path_factory):
    """The environment in which a worker finds that its machine has only so many MiB."""
    if WINDOWS:
        pytest.skip("Windows has no LD_PRELOAD")
    folder = tmp_path_factory.mktemp("small")
    (folder / "small.c").write_text(
        "#include <stdlib.h>\n#include <unistd.h>\nlong __sysconf(int);\n"
        'long sysconf(int n) { return n == _SC_PHYS_PAGES ? atol(getenv("MIB")) * 1048576 / getpagesize()'
        " : __sysconf(n); }\n"
    )
    run("cc", "-shared", "-fPIC", "-o", folder / "small.so", folder / "small.c")
    return lambda mib: {"LD_PRELOAD": str(folder / "small.so"), "MIB": str(mib)}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.stopping.set()
        hub.shutdown()


@pytest.fixture(scope="session")
def peer_python():
    """A Python that has llama-cpp-python."""
    python = os.environ.get("LLAMAPY_TEST_PEER_PYTHON", "")
    if not Path(python).is_file():
        pytest.skip("LLAMAPY_TEST_PEER_PYTHON is not set")
    return python
