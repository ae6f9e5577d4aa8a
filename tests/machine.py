"""Drives the whole public API at random, on tiny models: python tests/machine.py STEPS [THREADS]

It fails on a signal, a hang, an undocumented exception, a leak, or logits that differ from a fresh context's.
With THREADS, that many calls overlap, threads switch every microsecond, and logits are not compared.
"""

import asyncio
import faulthandler
import gc
import itertools
import math
import os
import sys
import tempfile
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from helpers import ROOT, assert_close, fresh_logits, gpus, noise, shown, user, wait_until, workers
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import llamapy
from llamapy._loop.cache import layout
from llamapy._safe import context_params
from llamapy._safe.handle import live_allocations
from llamapy._safe.threads import compute
from llamapy._util.options import declared

FOLDER = "conversations"  # in the working folder, which is a temporary one
HANG = 120  # seconds for one step
DOCUMENTED = (llamapy.Error, ValueError, TypeError, OSError)
ARCHITECTURES = ["llama", "gemma2", "mamba", "lfm2", "qwen2vl", "long_rope", "bert"]
PROJECTORS = {"llama": "idefics3", "gemma2": "gemma3", "lfm2": "idefics3", "qwen2vl": "qwen2vl_merger"}

NUMBERS = [0, 1, -1, 2, 3, 255, 2**31, 2**32 + 5, -(2**63), 10**400, 1e-300, 0.5, 1e300, math.nan, -math.inf]
OTHERS = [
    None,
    True,
    "",
    "auto",
    "q8_0",
    "\0",
    "\ud800",
    "(",
    b"a",
    object(),
    len,
    int,
    np.zeros((2, 2)),
    np.int8(3),
]
atoms = st.sampled_from(NUMBERS + OTHERS)
keys = st.sampled_from([0, 5, -1, 2**40, None, "", "role", "content", "type", "name", "function", "CPU"])
wild = atoms | st.lists(atoms, max_size=2) | st.dictionaries(keys, atoms, max_size=2)
wild |= st.lists(st.dictionaries(keys, atoms, max_size=2), min_size=1, max_size=1)


def mostly(usual, otherwise=wild):
    return st.integers(0, 5).flatmap(lambda n: otherwise if n == 5 else usual)


def options(kind, required=None, **usual):
    """Sensible options, and sometimes one of any name with any value."""
    fixed = {name: st.sampled_from(values) for name, values in (required or {}).items()}
    sensible = st.fixed_dictionaries(fixed, optional={n: st.sampled_from(v) for n, v in usual.items()})
    odd = st.dictionaries(st.sampled_from([*declared(kind), "unknown"]), wild, min_size=1, max_size=1)
    return st.builds(dict.__or__, sensible, mostly(st.just({}), odd))


picks = st.integers(0, 3)
texts = st.sampled_from(["a", "the cat", "the cat sat " * 3, "🦙<|im_end|>", "b" * 70])
images = mostly(st.sampled_from([noise(0, 20, 60), noise(1, 30, 30)]))
with_media = st.lists(images | texts, min_size=1, max_size=2).map(lambda items: shown(*items))
prompts = mostly(
    with_media | texts | texts.map(user) | st.lists(st.integers(0, 261), min_size=1, max_size=40)
)
loading = options(llamapy.ModelOptions, mmap=[False], n_gpu_layers=[0])
opening = options(
    llamapy.ContextOptions,
    {"n_ctx": [None, 128, 40]},
    cache_dir=[FOLDER],
    n_seq_max=[1, 3],
    n_ubatch=[8],
    flash_attn=[False],
    context_shift=[True],
    kv_unified=[False],
    draft=["lookup"],
    hooks=[{"attn_norm-0": lambda name, values: None}],
)
plain = options(
    llamapy.GenerateOptions,
    {"max_tokens": [4, 1, 0, 60]},
    temperature=[0],
    top_k=[0],
    logits_processor=[lambda tokens, logits: -logits],
    stop=["a"],
    logprobs=[2],
    repeat_penalty=[1.5],
    cache_prompt=[False],
)
constrained = options(llamapy.GenerateOptions, {"max_tokens": [30], "schema": [{"enum": ["left", [1, 2]]}]})
generating = mostly(plain, constrained)


class Machine(RuleBasedStateMachine):
    folder: Path
    threads = 0
    pair = None  # two devices, for replicas
    counts = Counter()

    def __init__(self):
        super().__init__()
        self.held = defaultdict(lambda: deque(maxlen=4))  # older objects are dropped
        self.pool, self.pending = ThreadPoolExecutor(self.threads or 1), deque()
        self.judges = {}

    def act(self, name, kind, pick, action, keep=None):
        """Apply `action` to one of the objects of this `kind`, and hold its result as a `keep`."""
        held = list(self.held[kind]) if kind else [None]
        if not held:
            return

        def attempt(target):
            try:
                result = action(target)
            except DOCUMENTED as error:
                assert "could not evaluate" not in str(error)  # the scheduler must never ask too much
                return f"{name} refused"
            if keep:
                self.held[keep].append(result)
            return name

        faulthandler.dump_traceback_later(HANG, exit=True)
        self.pending.append(self.pool.submit(attempt, held[-1 - pick % len(held)]))
        self.settle(max(0, self.threads - 1))

    def open(self, architecture, **given):
        projector = self.folder / PROJECTORS[architecture] if architecture in PROJECTORS else None
        return llamapy.Model(self.folder / architecture, **{"mmproj": projector} | given)

    def settle(self, leave):
        while len(self.pending) > leave:
            self.counts[self.pending.popleft().result()] += 1

    def teardown(self):
        self.settle(0)
        self.pool.shutdown()
        self.held.clear()
        self.judges.clear()
        wait_until(lambda: not live_allocations() or (gc.collect() and False))

    @initialize(
        architecture=st.sampled_from(ARCHITECTURES[:-1]),
        flash_attn=st.sampled_from(["auto", False]),
        copies=picks,
    )
    def start(self, architecture, flash_attn, copies):
        replicas = {"devices": self.pair, "replicas": 2} if self.pair and copies == 2 else {}
        self.counts.update(["replicated"] * bool(replicas))
        self.held["model"].append(model := self.open(architecture, **replicas))
        self.held["context"].append(
            context := model.context(n_ubatch=32, cache_dir=FOLDER, flash_attn=flash_attn)
        )
        self.held["sequence"].append(context.sequence().feed("the"))
        self.held["embedder"].append(model.embedder(n_ctx=32))

    @rule(architecture=st.sampled_from(ARCHITECTURES), given=loading, odd=mostly(st.none()))
    def load_model(self, architecture, given, odd):
        def load(_):
            return self.open(architecture, **given) if odd is None else llamapy.Model(odd, **given)

        self.act("Model", None, 0, load, "model")

    @rule(architecture=st.sampled_from(ARCHITECTURES), given=options(llamapy.ContextOptions, n_ctx=[64]))
    def estimate(self, architecture, given):
        self.act("estimate", None, 0, lambda _: llamapy.estimate(self.folder / architecture, **given))

    @rule(pick=picks, given=opening)
    def open_context(self, pick, given):
        self.act("context", "model", pick, lambda model: model.context(**given), "context")

    @rule(pick=picks, given=options(llamapy.EmbedderOptions, {"n_ctx": [32]}, pooling=["cls", "last"]))
    def open_embedder(self, pick, given):
        self.act("embedder", "model", pick, lambda model: model.embedder(**given), "embedder")

    @rule(pick=picks, method=st.sampled_from(["tokenize", "detokenize", "chat_tokens"]), value=prompts)
    def convert_text(self, pick, method, value):
        self.act("text", "model", pick, lambda model: getattr(model, method)(value))

    @rule(pick=picks, method=st.sampled_from(["text", "piece", "score", "attributes", "is_eog"]), token=wild)
    def look_up(self, pick, method, token):
        self.act("vocab", "model", pick, lambda model: getattr(model.vocab, method)(token))

    @rule(pick=picks, name=mostly(st.just("{}.lora"), st.sampled_from(["llama.lora", "llama"])))
    def load_adapter(self, pick, name):
        def load(model):
            return model.adapter(self.folder / name.format(model.architecture))

        self.act("adapter", "model", pick, load, "adapter")

    @rule(pick=picks, count=st.integers(0, 2), scale=mostly(st.just(0.5)), odd=mostly(st.none()))
    def set_adapters(self, pick, count, scale, odd):
        scales = dict.fromkeys(list(self.held["adapter"])[::-1][:count], scale) if odd is None else odd
        self.act("set_adapters", "context", pick, lambda context: context.set_adapters(scales))

    @rule(pick=picks)
    def sleep(self, pick):
        self.act("sleep", "context", pick, lambda context: context.sleep())

    @rule(pick=picks)
    def flush(self, pick):
        self.act("flush", "context", pick, lambda context: context.flush())

    @rule(pick=picks, count=st.sampled_from([70, 270]))
    def feed_much(self, pick, count):
        def feed(sequence):
            before = sequence._loop.context.n_ctx
            sequence.feed([7] * count)
            self.counts.update(["grown"] * (sequence._loop.context.n_ctx > before))

        self.act("feed", "sequence", pick, feed)

    @rule(pick=picks, count=st.integers(2, 4))
    def crowd(self, pick, count):
        def unrelated(context):
            list(context.generate_many([[9 + n] * 70 for n in range(count)], max_tokens=3))
            self.counts.update(
                ["divided"] * (1 < context._loops[0]._runner.limits.n_streams < context.n_seq_max)
            )

        self.act("crowd", "context", pick, unrelated)

    @rule(pick=picks, prompt=prompts, given=generating)
    def generate(self, pick, prompt, given):
        self.act("generate", "context", pick, lambda context: context.generate(prompt, **given))

    @rule(pick=picks, prompt=prompts, given=generating, run_ahead=st.booleans())
    def stream(self, pick, prompt, given, run_ahead):
        def start(context):
            return context.stream(prompt, run_ahead=run_ahead, **given)

        self.act("stream", "context", pick, start, "stream")

    @rule(pick=picks, count=st.sampled_from([1, 3, None]))
    def read(self, pick, count):
        self.act("read", "stream", pick, lambda stream: list(itertools.islice(stream, count)))

    @rule(pick=picks, many=mostly(st.lists(prompts, max_size=5)), given=generating, count=st.integers(1, 5))
    def generate_many(self, pick, many, given, count):
        def some(context):
            return list(itertools.islice(context.generate_many(many, **given), count))

        self.act("generate_many", "context", pick, some)

    @rule(pick=picks, rows=st.lists(st.tuples(prompts, generating), max_size=4))
    def generate_rows(self, pick, rows):
        def every(context):
            requests = [llamapy.Request(prompt, **given) for prompt, given in rows]
            results = list(context.generate_many(requests, return_exceptions=True))
            assert len(results) == len(rows)
            assert all(isinstance(result, (llamapy.Completion, *DOCUMENTED)) for result in results)

        self.act("generate_rows", "context", pick, every)

    @rule(pick=picks, prompt=prompts, choices=mostly(st.lists(texts, max_size=4)))
    def score_choices(self, pick, prompt, choices):
        self.act("score_choices", "context", pick, lambda context: context.score_choices(prompt, choices))

    @rule(pick=picks, name=st.sampled_from(["usage", "timings", "completion"]))
    def ask_stream(self, pick, name):
        self.act("ask_stream", "stream", pick, lambda stream: getattr(stream, name))

    @rule(pick=picks, given=st.lists(texts, max_size=3), patience=st.sampled_from([None, 0, 0.001]))
    def aembed(self, pick, given, patience):
        async def several(embedder):
            calls = [asyncio.wait_for(embedder.aembed(text, truncate=True), patience) for text in given]
            for result in await asyncio.gather(*calls, return_exceptions=True):
                assert isinstance(result, (np.ndarray, asyncio.TimeoutError, llamapy.ClosedError))

        self.act("aembed", "embedder", pick, lambda embedder: asyncio.run(several(embedder)))

    @rule(pick=picks, prompt=prompts, given=generating, patience=st.sampled_from([None, 0, 0.002]))
    def in_asyncio(self, pick, prompt, given, patience):
        async def both(context):
            async for _ in context.astream(prompt, **given):
                break
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(context.agenerate(prompt, **given), patience)

        self.act("asyncio", "context", pick, lambda context: asyncio.run(both(context)))

    @rule(pick=picks, prompt=prompts)
    def score(self, pick, prompt):
        self.act("score", "context", pick, lambda context: context.score(prompt).perplexity)

    @rule(pick=picks, prompt=prompts)
    def open_sequence(self, pick, prompt):
        self.act("sequence", "context", pick, lambda context: context.sequence().feed(prompt), "sequence")

    @rule(pick=picks, prompt=prompts)
    def feed(self, pick, prompt):
        self.act("feed", "sequence", pick, lambda sequence: sequence.feed(prompt))

    @rule(pick=picks, given=generating, streaming=st.booleans())
    def extend(self, pick, given, streaming):
        method, keep = ("stream", "stream") if streaming else ("generate", None)
        self.act("extend", "sequence", pick, lambda sequence: getattr(sequence, method)(**given), keep)

    @rule(pick=picks)
    def fork(self, pick):
        self.act("fork", "sequence", pick, lambda sequence: sequence.fork(), "sequence")

    @rule(pick=picks, count=mostly(st.integers(0, 12)))
    def rewind(self, pick, count):
        self.act("rewind", "sequence", pick, lambda sequence: sequence.rewind(count))

    @rule(pick=picks, name=mostly(st.just("saved"), st.sampled_from(["", "absent/saved", "\0"])))
    def save(self, pick, name):
        self.act("save", "sequence", pick, lambda sequence: sequence.save(self.folder / name))

    @rule(pick=picks, name=mostly(st.just("saved"), st.sampled_from(["", "absent", "llama"])))
    def load(self, pick, name):
        def load(context):
            if pick % 2:  # what chance last saved is seldom of the same model
                context.sequence().feed([5, 6]).save(self.folder / "saved")
            return context.load(self.folder / name)

        self.act("load", "context", pick, load, "sequence")

    @rule(pick=picks)
    def logits(self, pick):
        def compare(sequence):
            logits = sequence.logits
            if not self.threads and not sequence._loop.adapters:
                for architecture in ARCHITECTURES[:-1]:
                    if architecture not in self.judges:
                        judge = self.open(architecture)
                        self.judges[architecture] = judge, judge.context()._files.key.setting("", True)
                    judge, usual = self.judges[architecture]
                    if sequence._files.key.setting("", True) == usual:
                        assert_close(
                            logits, fresh_logits(judge, sequence._copy(), n_ctx=judge.n_ctx_train), 0.05
                        )
                        self.counts.update(["compared"])

        self.act("logits", "sequence", pick, compare)

    @rule(pick=picks, given=mostly(st.lists(texts, max_size=3)), truncate=mostly(st.just(True)), ranks=picks)
    def embed(self, pick, given, truncate, ranks):
        method, arguments = ("rerank", ["a", given]) if ranks == 3 else ("embed", [given])
        self.act("embed", "embedder", pick, lambda each: getattr(each, method)(*arguments, truncate=truncate))

    @rule(
        kind=st.sampled_from(["stream", "sequence", "adapter", "embedder", "context", "model"]),
        pick=picks,
        how=st.sampled_from(["close", "drop", "collect"]),
    )
    def end(self, kind, pick, how):
        def end(target):
            if how == "close":
                target.close()
                return
            self.held[kind].remove(target)
            cycle = [target]
            cycle.append(cycle if how == "collect" else None)

        self.act(how, kind, pick, end)
        gc.collect(1)


@contextmanager
def two_devices():
    """Two GPUs, or else two workers, or else none."""
    if len(gpus()) > 1 or "RPC" not in llamapy.engine().backends:
        yield gpus()[:2] if len(gpus()) > 1 else None
        return
    with workers() as devices:
        yield devices


def main(steps, threads=0):
    sys.path.append(str(ROOT / "scripts"))
    from generated import tiny_models, tiny_projectors

    faulthandler.enable()
    gc.freeze()
    if threads:
        sys.setswitchinterval(1e-6)
    context_params.INITIAL_N_CTX = 256
    layout._NEW_CONTEXT, layout._HEADROOM, layout._READS_ON_CPU, layout._READS_ON_GPU = 0, 8, 1, 1
    compute._LINGER = 0.002  # so that threads end and start all the time
    sys.unraisablehook = lambda failure: Machine.counts.update([f"UNRAISABLE {failure.exc_value!r}"])
    quick = settings(
        max_examples=min(40, 1 + steps // 75),
        stateful_step_count=100,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with tempfile.TemporaryDirectory() as name, two_devices() as Machine.pair:
        Machine.folder, Machine.threads = Path(name), threads
        os.chdir(name)
        tiny_models.write(Machine.folder / "long_rope", n_ctx=1024, long_rope=256)
        for architecture in (name for name in ARCHITECTURES if name != "long_rope"):
            kind = PROJECTORS.get(architecture)
            markers = tiny_projectors.KINDS[kind][1] if kind else ()
            tiny_models.write(Machine.folder / architecture, architecture, markers=markers)
            if kind:
                tiny_projectors.write(Machine.folder / kind, kind)
            tiny_models.write_adapter(Machine.folder / f"{architecture}.lora", 1, architecture=architecture)
        for number in itertools.takewhile(lambda _: Machine.counts.total() < steps, itertools.count()):
            run_state_machine_as_test(seed(number)(lambda: Machine()), settings=quick)
    print(f"{Machine.counts.total()} steps:", dict(sorted(Machine.counts.items())))
    assert not any(name.startswith("UNRAISABLE") for name in Machine.counts)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
