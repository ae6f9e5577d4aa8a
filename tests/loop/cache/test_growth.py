"""A context with no n_ctx grows when its requests need that, sleeps when told to, and loses nothing by
either.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from generated import tiny_models
from helpers import (
    ARCHITECTURES,
    EXACT,
    GREEDY,
    Meter,
    Steps,
    assert_close,
    cli,
    finish,
    fresh_logits,
    noise,
    script,
    shown,
    tokens,
    user,
)

import llamapy
from llamapy._loading import measuring, resizable
from llamapy._loop.store.budget import shared_budget
from llamapy._safe import context_params
from llamapy._util import host

pytestmark = pytest.mark.on_gpus

SMALL = {"n_ubatch": 64, "n_seq_max": 4, **EXACT}
LIMIT = 4096


@pytest.fixture(autouse=True)
def starts_small(monkeypatch):
    monkeypatch.setattr(context_params, "INITIAL_N_CTX", 256)


@pytest.fixture
def long_model(tiny_file):
    return lambda architecture="llama": llamapy.Model(tiny_file(architecture, n_ctx=LIMIT))


@pytest.fixture
def no_more_than(monkeypatch):
    """Lets no context be larger than this one is now, times a factor."""

    def limit(context, factor):
        now = sum(measuring.own_bytes(context._loop.context).values())
        state = sum(each.cache for each in context.memory.values())
        monkeypatch.setattr(
            measuring, "fits", lambda more, _: sum(more.values()) <= (factor - 1) * now + state
        )

    return limit


def size(context):
    context._loop.join()
    return context._loop.context.n_ctx


def held(context):
    return sum(each.cache + each.compute for each in context.memory.values())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_forks_cross_growth_and_sleep_with_nothing_evaluated_again(long_model, architecture):
    model = long_model(architecture)
    context = model.context(**SMALL)
    steps = Steps(context)
    trunk = context.sequence().feed(tokens(100))
    forks = [trunk.fork().feed(tokens(2, seed)) for seed in (1, 2)]
    assert (context.n_ctx, context.max_length, size(context)) == (LIMIT, LIMIT, 256)
    steps.take()

    forks[1].feed(tokens(300, 3))
    assert (steps.take(), size(context)) == (300, 512)
    context.sleep()
    assert held(context) == 0
    for each in forks:
        each.feed([5])
    # There the second fork took the first one's slot, so the first goes back to a checkpoint.
    n_retaken = 34 if architecture == "gemma2" else 0
    assert steps.take() == 2 + n_retaken and held(context) > 0
    for each in forks:
        assert_close(each.logits, fresh_logits(model, each.tokens, n_ctx=512, **SMALL), 2e-3)


def test_shared_windows_are_separated_when_the_cache_outgrows_them(tiny_file):
    model = llamapy.Model(
        tiny_file("gemma2", n_ctx=LIMIT, metadata=(("gemma2.attention.sliding_window", 100),))
    )
    prompts, asked = [tokens(200) + tokens(2, seed) for seed in range(4)], {"max_tokens": 150, **GREEDY}
    expected = [model.context(n_ctx=512, **SMALL).generate(prompt, **asked).tokens for prompt in prompts]
    context = model.context(draft=None, **SMALL)
    assert not context._loop.context.has_short_windows
    steps = Steps(context).hold()
    streams = [context.stream(prompt, **asked) for prompt in prompts]
    steps.release()
    assert [finish(stream).tokens for stream in streams] == expected
    assert context._loop.context.has_short_windows and steps.take() == 1 + 200 + 4 * (2 + 149)


@pytest.mark.parametrize("options", [{}, {"kv_unified": False}, {"draft": "model"}], ids=str)
def test_streams_only_pause(long_model, options):
    model, asked = long_model(), {"max_tokens": 200, "cache_prompt": False, **GREEDY}
    options = {"draft": model} if "draft" in options else options
    prompts = [tokens(60, seed) for seed in range(3)]
    expected = [reply.tokens for reply in model.context(n_ctx=1024, **SMALL).generate_many(prompts, **asked)]
    context = model.context(**SMALL | {"draft": None} | options)
    steps = Steps(context).hold()
    streams = [context.stream(prompt, **asked) for prompt in prompts]
    steps.release()
    replies = list(map(finish, streams))
    assert [reply.tokens for reply in replies] == expected
    assert size(context) > 780
    if "draft" not in options:
        assert steps.take() == 1 + 3 * (60 + 199)
    else:
        assert all(reply.usage.accepted_tokens > 150 for reply in replies)
        context.sleep()
        assert not any(each.cache for each in context.memory.values())
        assert context.generate(prompts[0], **asked).usage.accepted_tokens > 100


def test_images_adapters_and_hooks_cross_over(seeing, tmp_path):
    model, meter = seeing("qwen2vl_merger", n_ctx=LIMIT), Meter()
    adapters = [model.adapter(tiny_models.write_adapter(tmp_path / "a.gguf", 1, architecture="qwen2vl"))]
    context = model.context(adapters=adapters, hooks=meter.hooks, **SMALL)
    sequence = context.sequence().feed(shown(noise(), "a"))
    meter.take()
    sequence.feed(tokens(300))
    context.sleep()
    sequence.feed([5])
    assert meter.take() == 301
    fixed = model.context(n_ctx=512, adapters=adapters, **SMALL).sequence()
    assert_close(sequence.logits, fixed.feed(shown(noise(), "a")).feed([*tokens(300), 5]).logits, 2e-3)


def test_idle_conversations_and_shared_prefixes_do_not_grow_it(long_model):
    context = long_model().context(**SMALL)
    for seed in range(5):
        context.generate(tokens(150, seed), max_tokens=2)
    assert context.generate(tokens(150, 0), max_tokens=2).usage.cached_tokens == 149
    list(context.generate_many([tokens(150, 9) + tokens(4, seed) for seed in range(8)], max_tokens=2))
    assert size(context) == 256


def test_an_explicit_n_ctx_is_reserved_at_once(long_model):
    fixed, growing = (long_model().context(n_ctx=n_ctx, **SMALL) for n_ctx in (1024, None))
    assert (fixed.n_ctx, size(fixed)) == (1024, 1024) and held(fixed) > held(growing)
    with pytest.raises(llamapy.ContextFullError, match="holds 1024"):
        fixed.generate(tokens(1025))
    with pytest.raises(llamapy.ContextFullError, match="holds 4096"):
        growing.generate(tokens(4097))
    with pytest.warns(UserWarning, match="4,096 tokens that this model was trained on"):
        long_model().context(n_ctx=5000)


@pytest.mark.filterwarnings("error")
def test_a_long_context_with_rope_scaling_gives_no_warning(long_model):
    assert long_model().context(n_ctx=5000, rope_scaling_type="yarn", rope_freq_scale=0.5).max_length == 5000


def test_without_memory_it_goes_on_at_its_size(long_model, no_more_than):
    context = long_model().context(**SMALL)
    kept = context.sequence().feed(tokens(100))
    no_more_than(context, 1)
    with pytest.raises(llamapy.ContextFullError, match=r'300 tokens.*holds 256.*MiB.*type_k="q8_0"'):
        context.generate(tokens(300, 1))
    assert context.generate([*kept.tokens, 5], max_tokens=1).usage.cached_tokens == 100
    reply = context.generate(tokens(200, 2), **GREEDY)
    assert (reply.finish_reason, len(reply.tokens)) == ("length", 57)
    replies = context.generate_many([tokens(150, seed) for seed in range(3)], max_tokens=60, **GREEDY)
    assert [len(reply.tokens) for reply in replies] == [60] * 3
    no_more_than(context, 9)
    assert len(context.generate(tokens(300, 1), max_tokens=1, **GREEDY).tokens) == 1
    assert size(context) == 512


def test_it_takes_what_fits_when_double_does_not(long_model, no_more_than):
    context = long_model().context(**SMALL)
    context.generate(tokens(300), max_tokens=1)
    no_more_than(context, 1.5)
    context.generate(tokens(600), max_tokens=1)
    assert size(context) == 768


def test_a_context_that_shifts_does_so_at_the_size_it_can_have(long_model, no_more_than):
    context = long_model().context(context_shift=True, **SMALL)
    no_more_than(context, 1)
    assert len(context.generate(tokens(200), max_tokens=200, **GREEDY).tokens) == 200


def test_a_device_that_has_less_than_it_said_loses_nothing(long_model, monkeypatch):
    def refuse(*_):
        raise llamapy.DeviceError("out of memory")

    context = long_model().context(**SMALL)
    steps, kept = Steps(context), context.sequence().feed(tokens(100))
    monkeypatch.setattr(resizable, "ContextHandle", refuse)
    with pytest.raises(llamapy.ContextFullError):
        context.generate(tokens(300, 1))
    context.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(measuring, "ContextHandle", refuse)
        with pytest.raises(llamapy.DeviceError, match="out of memory"):
            kept.feed([5])
    steps.take()
    kept.feed([5])
    assert steps.take() == 1


@pytest.mark.cpu_only
def test_two_contexts_cannot_count_the_same_free_memory(long_model, monkeypatch):
    model = long_model()
    contexts = [model.context(**SMALL) for _ in range(2)]
    total, both_look = 2 * held(contexts[0]) + held(model.context(n_ctx=1024, **SMALL)), threading.Barrier(2)

    def available():
        free = total - sum(map(held, contexts))
        try:
            both_look.wait(0.2)  # which they could only do without a lock
        except threading.BrokenBarrierError:
            both_look.reset()
        return free

    def answers(context):
        try:
            return len(context.generate(tokens(1000), max_tokens=1, **GREEDY).tokens) == 1
        except llamapy.ContextFullError:
            return False

    monkeypatch.setattr(host, "available_memory", available)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(answers, contexts)) == [False, True]


def test_sleep_waits_for_earlier_requests_and_frees_what_it_says(tiny_file):
    """It counts a process's allocations, so it has one to itself."""
    source = f"""
        from llamapy._safe.handle import live_allocations
        llamapy._safe.context_params.INITIAL_N_CTX = 256
        model = llamapy.Model(path)
        before, context = live_allocations(), model.context(**{SMALL})
        initial = context.memory
        stream = context.stream([5] * 300, max_tokens=50, cache_prompt=False, **{GREEDY})
        context.sleep()
        context.sleep()
        assert len(list(stream)) == 50 and live_allocations() == before
        model.close()
        assert context.generate("a", max_tokens=1, **{GREEDY}).tokens and context.memory == initial
        context.sleep()
        context.close()
        assert live_allocations() == before - 1
    """
    script(source, tiny_file(n_ctx=8192))


def test_a_shift_reports_the_messages_that_it_left_out(model):
    chat = [{"role": "system", "content": "Be brief."}]
    for number in range(6):
        chat += [*user(f"question {number} " * 3), {"role": "assistant", "content": "answer " * 3}]
    chat += user("last")
    context = model.context(n_ctx=256, context_shift=True)
    usage = context.generate(chat, max_tokens=1).usage
    assert usage.dropped_messages > 0
    assert usage.prompt_tokens == len(model.chat_tokens([chat[0], *chat[1 + usage.dropped_messages :]]))
    assert context.generate(chat[:2], max_tokens=1).usage.dropped_messages == 0


@pytest.mark.cpu_only
def test_the_command_line_takes_a_long_prompt_with_no_options(tiny_file):
    shown = cli("run", tiny_file(n_ctx=8192), "-n", "1", "--speed", input="a" * 5000 + "\n").stderr
    assert "prompt: 50" in shown


def test_all_contexts_share_one_budget_of_host_memory(model, monkeypatch):
    assert 0 < shared_budget().limit <= min(2**33, host.available_memory())
    first, second, apart = (model.context(n_seq_max=1, cache_ram=ram) for ram in (None, None, 2**20))

    def visit(context, *seeds):
        return [context.generate(tokens(100, seed), max_tokens=1).usage.cached_tokens for seed in seeds]

    visit(first, 0, 1)
    monkeypatch.setattr(shared_budget(), "limit", 2.5 * first._loop._store.in_memory("")[0].size)
    visit(apart, 0, 1)
    visit(second, 2, 3, 4)
    assert (visit(apart, 0), visit(second, 2), visit(first, 0)) == ([99], [99], [0])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_separate_caches_all_cross_a_sleep(long_model, architecture):
    model = long_model(architecture)
    context = model.context(kv_unified=False, **SMALL)
    sequences = [context.sequence().feed(tokens(30, seed)) for seed in range(3)]
    steps = Steps(context)
    context.sleep()
    for each in sequences:
        assert_close(each.feed([5]).logits, fresh_logits(model, each.tokens, **SMALL), 2e-3)
    assert steps.take() == 3
