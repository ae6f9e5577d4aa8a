import functools
import gc
import io
import os
import shlex
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import psutil
import pytest

import llamapy
from llamapy._safe.workers import _connected

ROOT = Path(__file__).resolve().parent.parent
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEMPLATES = {
    file.stem: file.read_text("utf-8")
    for file in sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
}

WRAPPER = shlex.split(os.environ.get("LLAMAPY_TEST_WRAPPER", ""))  # such as valgrind, for `script`

WINDOWS = sys.platform == "win32"
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {}  # for `press_ctrl_c`
# Defines `mapped(name)` in a `script`: whether the process has mapped a file whose name holds that one's.
MAPPED = (
    "import os, psutil; "
    "mapped = lambda name: any(os.path.basename(name) in m.path for m in psutil.Process().memory_maps())"
)

GREEDY = {"temperature": 0, "ignore_eos": True}
EXACT = {"type_k": "f32", "type_v": "f32", "flash_attn": False}  # so that batching cannot tip a choice
ARCHITECTURES = ["llama", "gemma2", "mamba", "lfm2"]  # dense, sliding-window, recurrent and hybrid


def windows_lacks(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


NO_LINKS = windows_lacks("symbolic links for ordinary users")
only_on_windows = pytest.mark.skipif(not WINDOWS, reason="scripts/test windows runs it")


def press_ctrl_c(process, *its_children):
    """On Windows, every process of the console gets it. So that must be an `OWN_CONSOLE`."""
    if WINDOWS:
        source = (
            "import ctypes, sys; system = ctypes.windll.kernel32; system.FreeConsole(); "
            "assert system.AttachConsole(int(sys.argv[1])); system.SetConsoleCtrlHandler(None, True); "
            "assert system.GenerateConsoleCtrlEvent(0, 0)"
        )
        run(sys.executable, "-c", source, process.pid)
    else:
        for each in (process, *its_children):
            each.send_signal(signal.SIGINT)


@functools.cache
def gpus():
    """This machine's, and not those of workers."""
    return [each for each in llamapy.devices() if each.kind in ("gpu", "igpu") and "RPC" not in each.name]


def user(text):
    return [{"role": "user", "content": text}]


def noise(seed=0, height=60, width=90):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def parts(*items):
    """Text for strings, and images for anything else that is not a part already."""
    return [
        item
        if isinstance(item, dict)
        else {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image", "image": item}
        for item in items
    ]


def shown(*items):
    return user(parts(*items))


def sound(seconds=1.0, pitch=440, rate=16000, channels=1, form="WAV"):
    import soundfile

    wave, file = np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate) / 2, io.BytesIO()
    soundfile.write(file, np.repeat(wave[:, None], channels, 1), rate, format=form)
    return file.getvalue()


def tokens(count, seed=0):
    """Ordinary tokens of a tiny model. The first differs with the seed."""
    return [3 + seed % 250, *np.random.default_rng(seed).integers(3, 259, count - 1).tolist()]


def run(*command, status=0, timeout=590, env=None, **options):
    environment = os.environ | (env or {})
    options = {"encoding": "utf-8"} | ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options
    done = subprocess.run(
        list(map(str, command)), capture_output=True, timeout=timeout, env=environment, **options
    )
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    return done


def script(source, *arguments, python=sys.executable, **options):
    """Run code in a new process, where `path` is the first argument, and expect silence on stderr."""
    prelude = "import sys, llamapy\npath = sys.argv[1:] and sys.argv[1]\n"
    done = run(
        *WRAPPER, python, "-X", "faulthandler", "-c", prelude + textwrap.dedent(source), *arguments, **options
    )
    assert done.stderr == "" or options.get("status") == 1, done.stderr
    return done


def cli(*arguments, **options):
    return run(sys.executable, "-m", "llamapy", *arguments, **options)


def wait_until(condition, seconds=30):
    """A long wait asks less often, which leaves the cores to what it waits for."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        assert waited < seconds, "the condition never came true"
        time.sleep(min(max(0.005, waited / 20), 0.05))


def resident_mib():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def fresh_logits(model, prompt, **options):
    with model.context(**options) as context:
        return context.sequence().feed(prompt).logits


def assert_close(actual, expected, tolerance=0.02):
    if gpus():  # they multiply in half precision
        tolerance = max(tolerance, 0.01)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_as_if_alone(model, prompt, reply, expected):
    """Check a reply that has `logprobs` against a fresh context, and against the one that is `expected`.

    On a GPU, rounding varies with the batch and can tip a near tie, after which two replies rightly differ.
    """
    with model.context(**EXACT) as context:
        (score,) = context.score_choices(prompt, [reply.tokens])
    assert_close([each.logprob for each in reply.logprobs], score.logprobs, 0.04 if gpus() else 0.005)
    assert len(reply.tokens) == len(expected.tokens)
    if not gpus():
        assert reply.tokens == expected.tokens


def assert_alike(first, second):
    """A chi-squared test that two counts of equal total come from one distribution, at four deviations."""
    pairs = [(first[key], second[key]) for key in first.keys() | second.keys()]
    rare = [pair for pair in pairs if sum(pair) < 10]
    pairs = [pair for pair in pairs if sum(pair) >= 10] + [tuple(map(sum, zip(*rare, strict=True)))] * bool(
        rare
    )
    statistic = sum((a - b) ** 2 / (a + b) for a, b in pairs)
    assert len(pairs) > 2
    assert statistic < len(pairs) + 4 * (2 * len(pairs)) ** 0.5


def differences(found, expected, where=""):
    """Compare plain data with the peer's, field by field."""
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        return [each for key in found for each in differences(found[key], expected[key], f"{where}.{key}")]
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return [
            each
            for n, pair in enumerate(zip(found, expected, strict=True))
            for each in differences(*pair, f"{where}.{n}")
        ]
    is_close = isinstance(found, float) and isinstance(expected, float) and abs(found - expected) < 0.02
    return [] if is_close or found == expected else [f"{where}: {found!r}, but the peer has {expected!r}"]


class Meter:
    """Hooks that record how many tokens each evaluation of a context had."""

    def __init__(self, then=None):
        self.batches, self.then = [], then
        self.hooks = {"l_out-0": self.record}

    def record(self, _name, values):
        self.batches.append(values.size // values.shape[-1])
        if self.then:
            self.then()

    def take(self):
        total, self.batches = sum(self.batches), []
        return total


class Steps:
    """Records the steps that a context takes. Unlike hooks, it leaves bursts on, as users have them.

    `hold` stops the context in a step until `release`, so that the requests in between arrive together.
    """

    def __init__(self, context):
        self.context = context
        self.batches = []  # the tokens in each call to the engine, within bursts too
        self.longest_burst = 0
        self.entered, self._released = threading.Event(), threading.Event()
        self._released.set()
        runner = context._loop._runner
        self._prepare, self._read = runner.prepare, runner.read
        runner.prepare, runner.read = self._begin, self._record

    def _begin(self, step, n_threads):
        self.entered.set()
        self._released.wait()
        self._step = step
        return self._prepare(step, n_threads)

    def _record(self, batch):
        outcome = self._read(batch)
        entries = [entry for entry in self._step.entries if entry.tokens and entry.request in outcome.results]
        if entries and not outcome.mishap:
            fed_back = max(len(outcome.results[e.request].cached) - len(e.tokens) for e in entries)
            self.batches += [sum(len(entry.tokens) for entry in entries), *[len(entries)] * fed_back]
            self.longest_burst = max(self.longest_burst, 1 + fed_back)
        return outcome

    def hold(self):
        self._released.clear()
        self.entered.clear()
        self._blocker = self.context.stream([1], max_tokens=1, cache_prompt=False)
        self.entered.wait()
        return self

    def release(self):
        self._released.set()

    def take(self):
        """The tokens evaluated since the last call."""
        self.context._loop.join()
        total, self.batches = sum(self.batches), []
        return total


def cached_tokens(context, seq=0):
    context._loop.join()
    cache = context._loop._scheduler.cache
    return cache.tokens(cache.slots[seq])


def finish(stream):
    list(stream)
    return stream.completion


class Worker:
    """A real `llamapy worker` on a free loopback port."""

    def __init__(self, *arguments, env=None, port="0"):
        command = [sys.executable, "-m", "llamapy", "worker", "--port", port, "--threads", "1", *arguments]
        self.process = subprocess.Popen(
            command,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
            **OWN_CONSOLE,
        )
        line = self.process.stderr.readline()
        assert line.startswith("listening on 127.0.0.1:"), line
        self.address = line.split()[-1]

    def stop(self):
        self.process.kill()
        self.process.communicate()


@contextmanager
def workers(*environments):
    """Start a worker in each environment, by default two plain ones, and give their devices."""
    started = [Worker(env=env) for env in environments or (None, None)]
    try:
        yield [llamapy.connect(worker.address)[0] for worker in started]
    finally:
        gc.collect()  # a model that outlived its worker would end the process
        for worker in started:
            _connected.pop(worker.address, None)
            worker.stop()
