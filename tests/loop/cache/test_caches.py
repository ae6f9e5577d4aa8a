"""Checkpoints, short windows and conversations in host memory: what they save, and that logits stay right."""

import numpy as np
import pytest
from helpers import (
    ARCHITECTURES,
    EXACT,
    GREEDY,
    Steps,
    assert_as_if_alone,
    assert_close,
    fresh_logits,
    gpus,
    tokens,
    user,
)

import llamapy

pytestmark = pytest.mark.on_gpus

# As Qwen's does, it opens a thought for the next reply, and leaves that out of the earlier ones.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
FORGETFUL = {
    "gemma2": ("gemma2", ()),
    "mamba": ("mamba", ()),
    "lfm2": ("lfm2", ()),
    "lfm2 with a window": ("lfm2", (("lfm2.attention.sliding_window", 8),)),
}


@pytest.fixture(params=FORGETFUL)
def forgetful(request, tiny_file):
    architecture, metadata = FORGETFUL[request.param]
    return llamapy.Model(tiny_file(architecture, n_ctx=4096, template=REWRITING, metadata=metadata))


def assert_as_fresh(model, prompt, reply):
    """The reply's first log-probabilities are a fresh context's."""
    logits = fresh_logits(model, prompt, swa_full=True, checkpoint_ram=0, **EXACT)
    top = reply.logprobs[0].top
    assert_close([value - max(top.values()) for value in top.values()], logits[list(top)] - logits.max())


@pytest.mark.parametrize("n_seq_max", [pytest.param(1, marks=pytest.mark.cpu_only), 3])
def test_each_turn_of_a_rewritten_chat_evaluates_little(forgetful, n_seq_max):
    context, chat, n_before = forgetful.context(n_seq_max=n_seq_max, n_ubatch=64, **EXACT), [], 0
    for turn in range(20):
        chat += user(f"Question {turn}. " * (1 + turn % 5))
        reply = context.generate(chat, max_tokens=20 + 280 * (turn == 9), logprobs=8, **GREEDY)
        usage = reply.usage
        assert usage.prompt_tokens - usage.cached_tokens <= usage.prompt_tokens - n_before + 48
        assert_as_fresh(forgetful, forgetful.chat_tokens(chat), reply)
        chat.append({"role": "assistant", "content": f"Answer {turn}."})
        n_before = usage.prompt_tokens


def test_a_system_prompt_is_checkpointed_once_two_prompts_have_parted_there(forgetful):
    context, system = forgetful.context(n_ubatch=64, **EXACT), tokens(200)
    prompts = [system + tokens(600, seed) for seed in (1, 2, 3)]
    replies = [context.generate(prompt, max_tokens=1, logprobs=8) for prompt in prompts]
    assert replies[2].usage.cached_tokens == 200
    assert_as_fresh(forgetful, prompts[2], replies[2])


@pytest.mark.parametrize(("checkpoint_ram", "n_cached"), [(2**30, 268), (100, 0), (0, 0)])
def test_checkpoints_keep_to_their_memory(tiny_file, checkpoint_ram, n_cached):
    context = llamapy.Model(tiny_file("lfm2")).context(checkpoint_ram=checkpoint_ram)
    replies = [context.generate(tokens(300), max_tokens=5, **GREEDY) for _ in range(2)]
    assert replies[1].usage.cached_tokens == n_cached


def test_a_window_takes_less_memory_than_the_full_cache(tiny_file):
    model = llamapy.Model(tiny_file("gemma2", n_ctx=16384))
    short, full = (
        sum(each.cache for each in model.context(n_ctx=16384, swa_full=full).memory.values())
        for full in (False, True)
    )
    assert 0.5 < short / full < 0.53  # every other layer has a window


def test_many_forks_fit_a_cache_that_is_sized_by_its_window(tiny_file):
    model = llamapy.Model(
        tiny_file("gemma2", n_ctx=8192, metadata=(("gemma2.attention.sliding_window", 96),))
    )
    context = model.context(n_ctx=8192, n_ubatch=128, n_seq_max=4, draft=None, **EXACT)
    steps, trunk = Steps(context), context.sequence().feed(tokens(900))
    for _ in range(3):
        steps.take()
        forks = [trunk.fork() for _ in range(3)]
        for stream in [fork.stream(max_tokens=300, seed=n, ignore_eos=True) for n, fork in enumerate(forks)]:
            list(stream)
        assert steps.take() <= 3 * 300
        trunk = forks[0]
        assert_close(trunk.logits, fresh_logits(model, trunk.tokens, n_ctx=4096, swa_full=True, **EXACT))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("limit", [{"n_seq_max": 2}, {"n_ctx": 900}], ids=str)
def test_evicted_conversations_come_back_from_host_memory(tiny_file, architecture, limit):
    model = llamapy.Model(tiny_file(architecture, n_ctx=2048, template=REWRITING))
    context = model.context(n_ubatch=64, **limit, **EXACT)
    chats = [user(f"{number} says: " + "abc " * 40) for number in range(10)]
    for turn in range(3):
        for chat in chats:
            reply = context.generate(chat, max_tokens=8, logprobs=8, **GREEDY)
            assert not turn or reply.usage.prompt_tokens - reply.usage.cached_tokens < 100
            assert_as_fresh(model, model.chat_tokens(chat), reply)
            chat += [{"role": "assistant", "content": "Yes."}, *user("And?")]


def test_host_memory_keeps_to_its_limit_and_to_its_adapters(model, adapter_paths):
    def n_cached(context, seed, **options):
        return context.generate(tokens(200, seed), max_tokens=1, **options).usage.cached_tokens

    context = model.context(n_seq_max=1, cache_ram=250_000)  # two, at 512 bytes a token
    assert [n_cached(context, seed) for seed in (1, 2, 3, 4, 3, 1)] == [0, 0, 0, 0, 199, 0]
    assert [n_cached(context, 5, cache_prompt=False), n_cached(context, 1), n_cached(context, 5)] == [
        0,
        199,
        0,
    ]
    context.set_adapters([model.adapter(adapter_paths[0])])
    assert n_cached(context, 1) == 0
    context = model.context(n_seq_max=1, cache_ram=0)
    assert [n_cached(context, seed) for seed in (1, 2, 1)] == [0, 0, 0]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_cache_for_each_sequence(tiny_file, tmp_path, architecture):
    model = llamapy.Model(tiny_file(architecture))
    context = model.context(n_ctx=400, n_seq_max=4, kv_unified=False, **EXACT)
    prompts = [tokens(60) + tokens(9, seed) for seed in range(1, 7)]
    expected = model.context(**EXACT).generate_many(prompts, max_tokens=20, **GREEDY)
    replies = list(context.generate_many(prompts, max_tokens=20, logprobs=0, **GREEDY))
    for each in zip(prompts, replies, expected, strict=True):
        assert_as_if_alone(model, *each)
    assert sum(reply.usage.cached_tokens >= 60 for reply in replies) >= 2
    fork = context.sequence().feed(tokens(30)).fork().feed([5])
    fork.save(tmp_path / "saved")
    for other in (context, model.context(**EXACT)):
        assert_close(
            other.load(tmp_path / "saved").feed([6]).logits, fresh_logits(model, [*tokens(30), 5, 6])
        )
    with pytest.raises(llamapy.ContextFullError, match="holds 100"):
        context.generate(tokens(101))


@pytest.mark.parametrize("flash_attn", ["auto", True, False])
@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_idle_conversations_make_way_where_attention_would_read_them(tiny_file, architecture, flash_attn):
    context = llamapy.Model(tiny_file(architecture, n_ctx=4096)).context(n_ctx=4096, flash_attn=flash_attn)
    for seed in range(6):
        context.generate(tokens(500, seed), max_tokens=1)
    context.generate(tokens(5, 9), max_tokens=1)
    context._loop.join()
    n_held = context.n_ctx - context._loop._scheduler.cache.free_cells
    skips_them = flash_attn and (not gpus() or context._loop.context.gathers_on_gpu)
    assert n_held == (3005 if skips_them else 5)
    assert context.generate([*tokens(500, 2), 5], max_tokens=1).usage.cached_tokens == 500


@pytest.mark.parametrize(
    "options", [{}, {"swa_full": True}, {"kv_unified": False}, {"checkpoint_ram": 0}], ids=str
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_prompts_that_part_anywhere_get_a_fresh_contexts_logits(tiny_file, architecture, options):
    model, random = llamapy.Model(tiny_file(architecture)), np.random.default_rng(0)
    context, held = model.context(n_ctx=1024, n_ubatch=64, n_seq_max=3, **options, **EXACT), []
    prompts = [tokens(100)]
    for seed in range(1, 40):
        earlier = prompts[random.integers(len(prompts))]
        prompts.append(
            earlier[: -random.choice([1, 3, 9, 40])][:200] + tokens(random.choice([2, 30, 70]), seed)
        )
        held = [*held[-random.integers(1, 3) :], context.sequence().feed(prompts[-1])]
        assert_close(held[-1].logits, fresh_logits(model, prompts[-1], **EXACT))


def test_a_checkpoint_serves_a_copy_of_a_sequence_that_has_lost_its_whole_window(tiny_file):
    model, prompt = llamapy.Model(tiny_file("gemma2")), tokens(60)
    context = model.context(n_seq_max=4, n_ubatch=16, cache_ram=0)
    context.generate(prompt, max_tokens=400, **GREEDY)
    context.generate(tokens(400, 1), max_tokens=1, cache_prompt=False)  # it evicts the end of the first
    steps, other = Steps(context), [*prompt[:40], 5]
    assert_close(context.sequence().feed(other).logits, fresh_logits(model, other))
    assert steps.take() < 20
