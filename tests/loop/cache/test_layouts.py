"""Where attention reads others' cells, the cache's layout follows the load, and changes no result."""

import numpy as np
import pytest
from generated import attention_models
from helpers import EXACT, GREEDY, Steps, assert_close, finish, fresh_logits, gpus, noise, shown, tokens

import llamapy
from llamapy._loading import measuring
from llamapy._loop.cache import layout
from llamapy._safe import context as safe_context
from llamapy._safe import context_params

pytestmark = pytest.mark.on_gpus

LIMIT = 4096
SMALL = {"n_ubatch": 64, "n_seq_max": 8, "draft": None, **EXACT}
KINDS = {
    "dense": ("llama", {}),
    "short windows": ("gemma2", {}),
    "long windows": ("gemma2", {"metadata": (("gemma2.attention.sliding_window", 150),)}),
    "hybrid": ("lfm2", {}),
    "hybrid with a window": ("lfm2", {"metadata": (("lfm2.attention.sliding_window", 8),)}),
    "M-RoPE": ("qwen2vl", {}),
    "LongRoPE": ("llama", {"long_rope": 256}),
    "latent": None,
}


@pytest.fixture(autouse=True)
def changes_soon(monkeypatch):
    monkeypatch.setattr(context_params, "INITIAL_N_CTX", 256)
    for name, value in {"_NEW_CONTEXT": 0, "_READS_ON_GPU": 16, "_READS_ON_CPU": 16, "_HEADROOM": 32}.items():
        monkeypatch.setattr(layout, name, value)


@pytest.fixture
def load(tiny_file, tmp_path):
    def open_model(kind="dense"):
        if not KINDS[kind]:
            return llamapy.Model(attention_models.write(tmp_path / "latent.gguf", "deepseek2"))
        return llamapy.Model(tiny_file(KINDS[kind][0], n_ctx=LIMIT, **KINDS[kind][1]))

    return open_model


class Watched(Steps):
    """Also records each number of streams in turn, and the sequences of each step."""

    def __init__(self, context):
        super().__init__(context)
        self.layouts, self.seqs = [1], []

    def _begin(self, step, n_threads):
        if (n_streams := self.context._loop._runner.limits.n_streams) != self.layouts[-1]:
            self.layouts.append(n_streams)
        self.seqs.append(sorted(entry.seq for entry in step.entries))
        return super()._begin(step, n_threads)

    def together(self, prompts, lengths=None, **options):
        self.hold()
        lengths = lengths or [6] * len(prompts)
        streams = [
            self.context.stream(prompt, max_tokens=length, logprobs=3, **GREEDY, **options)
            for prompt, length in zip(prompts, lengths, strict=True)
        ]
        self.release()
        return list(map(finish, streams))


def assert_as_in_a_fixed_context(model, prompts, replies, **options):
    with model.context(n_ctx=LIMIT, kv_unified=True, **SMALL | options) as fixed:
        for prompt, reply in zip(prompts, replies, strict=True):
            logits = fixed.sequence().feed(prompt).feed(reply.tokens[:-1]).logits
            top = reply.logprobs[-1].top
            tolerance = 0.05 if options else 2e-3
            assert_close(list(top.values()), (logits - np.logaddexp.reduce(logits))[list(top)], tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_conversations_cross_every_change_with_nothing_evaluated_again(load, kind):
    model = load(kind)
    steps = Watched(context := model.context(**SMALL))
    first = [tokens(200, seed) for seed in range(2)]
    replies = steps.together(first)
    assert steps.layouts == [1, 2] and steps.take() == 1 + 2 * (200 + 5)
    assert_as_in_a_fixed_context(model, first, replies)

    context.sleep()
    second = [[*prompt, *reply.tokens, 7] for prompt, reply in zip(first, replies, strict=True)]
    second += [tokens(200, seed) for seed in (2, 3)]
    replies = steps.together(second)
    assert steps.layouts == [1, 2, 4] and steps.take() == 1 + 2 * (2 + 5) + 2 * (200 + 5)
    assert_as_in_a_fixed_context(model, second, replies)

    third = [[*prompt, *reply.tokens, 7] for prompt, reply in zip(second, replies, strict=True)]
    third[0] += tokens(1100, 9)  # four streams of its length would pass the limit
    replies = steps.together(third[::-1])
    assert 1 in steps.layouts[3:] and steps.take() == 1 + 4 * (2 + 5) + 1100
    assert_as_in_a_fixed_context(model, third[::-1], replies)
    assert (context.n_seq_max, context.max_length) == (8, LIMIT)


@pytest.mark.parametrize("kind", ["dense", "long windows", "hybrid"])
def test_a_gpus_flash_attention_changes_layout_too(two_gpus, load, kind):
    model, options = load(kind), {"flash_attn": "auto", "type_k": "f16", "type_v": "f16"}
    steps, prompts = Watched(model.context(**SMALL | options)), [tokens(200, seed) for seed in range(3)]
    assert_as_in_a_fixed_context(model, prompts, steps.together(prompts), **options)
    assert steps.layouts == ([1] if steps.context._loop.context.gathers_on_gpu else [1, 4])


@pytest.mark.parametrize("kind", ["long windows", "hybrid"])
def test_a_checkpoint_serves_in_another_layout(load, kind):
    model = load(kind)
    steps, prompts = Watched(model.context(**SMALL)), [tokens(300, seed) for seed in range(3)]
    steps.context.generate(prompts[0], max_tokens=200, **GREEDY)
    steps.together(prompts[1:])
    rewritten = [*prompts[0][:-4], 5, 6]
    (reply,) = steps.together([rewritten])
    assert steps.layouts[-1] > 1 and reply.usage.cached_tokens >= 300 - 32
    assert_as_in_a_fixed_context(model, [rewritten], [reply])


def test_what_is_saved_in_one_layout_is_restored_in_another(load, tmp_path):
    model = load()
    steps = Watched(context := model.context(cache_dir=tmp_path / "cache", **SMALL))
    prompts = [tokens(200, seed) for seed in range(3)]
    steps.together(prompts)
    saved = context.sequence().feed(prompts[0])
    saved.save(tmp_path / "sequence")
    assert steps.layouts[-1] > 1
    context.close()
    steps = Watched(context := model.context(cache_dir=tmp_path / "cache", **SMALL))
    loaded = context.load(tmp_path / "sequence").feed([5])
    continued = context.sequence().feed([*prompts[1], 5])
    assert steps.take() == 2 and steps.layouts == [1]
    for each in (loaded, continued):
        assert_close(each.logits, fresh_logits(model, each.tokens, **SMALL), 2e-3)


def test_the_streams_that_run_are_moved_together(load):
    steps = Watched(load().context(**SMALL))
    steps.together([tokens(200, seed) for seed in range(4)], [120, 40, 40, 120])
    assert [0, 3] in steps.seqs and steps.seqs[-2] == [0, 1]


@pytest.mark.parametrize(
    "options", [{"kv_unified": True}, {"kv_unified": False}, "prefix", "default"], ids=str
)
def test_the_layout_stays(load, options):
    """If it was asked for, if the prompts are mostly one prefix, or if attention skips the others anyway."""
    prompts = [tokens(300) * 2 * (options == "prefix") + tokens(60, seed) for seed in range(1, 6)]
    given = (
        {"prefix": SMALL, "default": {}}.get(str(options)) if isinstance(options, str) else SMALL | options
    )
    model = load() if options != "default" or not gpus() else llamapy.Model(load().path, n_gpu_layers=0)
    steps = Watched(model.context(**given))
    steps.together(prompts)
    assert steps.layouts == ([1, 8] if options == {"kv_unified": False} else [1])


@pytest.mark.parametrize("failure", ["no memory", "a state that the engine refuses"])
def test_a_change_that_fails_loses_nothing(load, monkeypatch, failure):
    model = load()
    steps, prompts = Watched(model.context(n_ctx=LIMIT, **SMALL)), [tokens(200, seed) for seed in range(3)]
    with monkeypatch.context() as patched:
        if failure == "no memory":
            patched.setattr(measuring, "fits", lambda *_: False)
        else:
            patched.setattr(safe_context, "adapted", lambda state, *_: state)
        replies = steps.together(prompts)
    assert steps.layouts == [1] and steps.take() == 1 + 3 * (200 + 5)
    assert_as_in_a_fixed_context(model, prompts, replies)


def test_images_cross_over(seeing):
    model = seeing("qwen2vl_merger", n_ctx=LIMIT)
    steps = Watched(model.context(**SMALL))
    encodings = steps.context._loop._encodings
    start = encodings.start

    def encode_at_once(*job):
        """Otherwise the first reply may end before the last image is encoded."""
        start(*job)
        if task := encodings._task:
            task.join(None)

    encodings.start = encode_at_once
    chats = [shown(noise(seed), f"{seed} and so on" * 15) for seed in range(3)]
    assert_as_in_a_fixed_context(model, chats, steps.together(chats))
    assert steps.layouts == [1, 4]


@pytest.mark.parametrize("kind", ["f32", "f16", "q8_0"])
def test_a_state_is_taken_whole_or_not_at_all(load, kind):
    model = load("long windows")
    options = SMALL | {"type_k": kind, "type_v": kind, "flash_attn": kind == "q8_0"}
    source, target = (model.context(**options, kv_unified=each) for each in (True, False))
    source.generate(tokens(3), max_tokens=1)
    source._loop.join()
    state = source._loop.context.export_state(0)
    for end in [*range(1, 90), *range(90, len(state), 211)]:
        assert not target._loop.context.import_state(1, state[:end], 3)
    assert target._loop.context.import_state(1, state, 3)
