"""Requests from many threads and tasks, with threads switching every microsecond."""

import asyncio
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import (
    ARCHITECTURES,
    EXACT,
    GREEDY,
    Steps,
    assert_as_if_alone,
    assert_close,
    cached_tokens,
    finish,
    fresh_logits,
    gpus,
    resident_mib,
    tokens,
    user,
)

import llamapy
from llamapy._loop import loop
from llamapy._util import host

pytestmark = pytest.mark.on_gpus

ENDLESS = {"ignore_eos": True, "max_tokens": 10**9}


@pytest.fixture(autouse=True)
def switching_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.fixture(params=ARCHITECTURES)
def any_model(request, tiny_file):
    return llamapy.Model(tiny_file(request.param))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_threads_get_what_they_would_alone(tiny_file, architecture):
    model = llamapy.Model(tiny_file(architecture))

    def ask(context, n):
        return context.generate(tokens(5 + 7 * n, n), seed=n, max_tokens=20, ignore_eos=True, logprobs=0)

    shared = model.context(n_seq_max=4, **EXACT)
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda n: ask(shared, n), range(12)))
    for n, reply in enumerate(together):
        assert_as_if_alone(model, tokens(5 + 7 * n, n), reply, ask(model.context(**EXACT), n))


@pytest.mark.parametrize("name", ["smol", "gemma2", "mamba", "lfm2"])
def test_batched_logits_equal_a_fresh_contexts(request, tiny_file, name):
    model = request.getfixturevalue(name) if name == "smol" else llamapy.Model(tiny_file(name))
    context, prompts = model.context(n_ctx=512), [tokens(20) + tokens(3 + n, n) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        rows = list(pool.map(lambda prompt: context.sequence().feed(prompt).logits, prompts))
    for prompt, row in zip(prompts, rows, strict=True):
        assert_close(row, fresh_logits(model, prompt, n_ctx=64), 0.1)


def test_requests_share_steps_and_the_rest_queue_in_order(any_model):
    context = any_model.context(n_seq_max=3, draft=None)
    steps = Steps(context).hold()
    streams = [context.stream([10 + n], max_tokens=5, **GREEDY) for n in range(7)]
    steps.release()
    assert [len(finish(stream).tokens) for stream in streams] == [5] * 7
    assert steps.batches == [1] + [3] * 10 + [1] * 5
    assert steps.longest_burst > 1
    ends = [stream._output._ended_at for stream in streams]
    assert ends == sorted(ends)


def test_a_streams_completion_is_there_straight_after_its_last_chunk(context):
    for _ in range(500):
        stream = context.stream("a", max_tokens=1, ignore_eos=True)
        assert next(stream).finish_reason == stream.completion.finish_reason == "length"


def test_a_stream_closed_early_keeps_what_was_made(context):
    with context.stream(tokens(9), ignore_eos=True) as stream:
        read = next(stream).tokens
        assert stream.usage.completion_tokens >= 1
    made = stream.completion
    assert (made.tokens[:1], made.usage.prompt_tokens) == (read, 9)
    context._loop.join()
    assert stream.usage == made.usage == llamapy.Usage(9, 0, len(made.tokens))
    assert stream.timings == made.timings and made.timings.prompt > 0

    steps = Steps(context).hold()
    queued = context.stream("a")
    queued.close()
    steps.release()
    assert (queued.completion.finish_reason, queued.usage) == ("cancelled", llamapy.Usage(1, 0, 0))
    assert queued.timings.queued > 0 == queued.timings.prompt


def test_two_streams_interleaved_in_one_thread(model):
    for places in (1, 2):
        context = model.context(n_seq_max=places, **EXACT)
        streams = [context.stream(prompt, max_tokens=30, **GREEDY) for prompt in "ab"]
        assert len(list(zip(*streams, strict=True))) == 30
        alone = [context.generate(prompt, max_tokens=30, **GREEDY).text for prompt in "ab"]
        assert [stream.completion.text for stream in streams] == alone


def test_a_long_prompt_does_not_stall_a_stream(any_model):
    context = any_model.context(n_ctx=8192, n_ubatch=128, context_shift=True)
    steps = Steps(context)
    with context.stream("a", **ENDLESS) as stream:
        next(stream)
        context.generate(tokens(1000), max_tokens=1)
    assert max(steps.batches) == (128 if gpus() else 64 + 1)


def test_a_shared_system_prompt_is_evaluated_once(any_model):
    context = any_model.context(n_ctx=1600, n_seq_max=16)
    steps = Steps(context).hold()
    streams = [context.stream(tokens(1000) + tokens(10, n + 1), max_tokens=4, **GREEDY) for n in range(16)]
    steps.release()
    assert [finish(stream).usage.cached_tokens for stream in streams] == [0] + [1000] * 15
    assert steps.take() == 1 + 1000 + 16 * (10 + 3)


def test_more_sharers_than_places(model):
    context = model.context(n_ctx=1200)
    prompts = [tokens(1000) + tokens(10, n + 1) for n in range(16)]
    assert [r.usage.cached_tokens for r in context.generate_many(prompts, max_tokens=4)] == [0] + [1000] * 15


def test_idle_caches_are_evicted_oldest_first(model):
    context = model.context(n_ctx=100)

    def cached(seed):
        return context.generate(tokens(40, seed), max_tokens=1).usage.cached_tokens

    assert [cached(1), cached(2), cached(1), cached(3), cached(1)] == [0, 0, 39, 0, 39]
    assert cached(2) < 39


def test_requests_that_outgrow_the_context_together_all_finish(any_model):
    model = any_model
    options = {"max_tokens": 70, **GREEDY}
    prompts = [tokens(20, n) for n in range(8)]
    replies = list(model.context(n_ctx=100, **EXACT).generate_many(prompts, **options))
    assert [r.tokens for r in replies] == [
        model.context(**EXACT).generate(p, **options).tokens for p in prompts
    ]


def test_one_failure_or_cancellation_leaves_the_others_alone(any_model):
    model = any_model
    context = model.context(**EXACT)
    steps = Steps(context).hold()
    good = context.stream("a", max_tokens=50, **GREEDY)
    doomed = context.stream("b", regex="[xy]", logit_bias=dict.fromkeys(model.tokenize("xy"), -float("inf")))
    dropped = context.stream("c", **ENDLESS)
    steps.release()
    next(dropped)
    dropped.close()
    with pytest.raises(llamapy.Error, match="every token is forbidden"):
        list(doomed)
    assert finish(good).tokens == model.context(**EXACT).generate("a", max_tokens=50, **GREEDY).tokens
    assert list(dropped) == []


def test_dropping_a_stream_frees_its_place(model):
    context = model.context(n_seq_max=1, context_shift=True)
    next(context.stream("a", **ENDLESS))
    assert context.generate("b", max_tokens=1, **GREEDY).tokens


def test_a_full_queue_is_refused(model, monkeypatch):
    monkeypatch.setattr(loop, "MAX_QUEUE", 5)
    context = model.context()
    steps = Steps(context).hold()
    streams = [context.stream("a", max_tokens=1) for _ in range(5)]
    with pytest.raises(llamapy.QueueFullError, match="5 requests are already waiting"):
        context.stream("a")
    steps.release()
    assert all(map(finish, streams))


def test_asyncio_equals_threads(model):
    context, options = model.context(**EXACT), {"max_tokens": 20, **GREEDY}

    async def streamed(prompt):
        async with context.astream(prompt, **options) as stream:
            assert "".join([chunk.text async for chunk in stream]) == stream.completion.text
        return stream.completion

    async def main():
        return await asyncio.gather(*(ask(p) for p in "abcde" for ask in (streamed, generated)))

    def generated(prompt):
        return context.agenerate(prompt, **options)

    expected = [context.generate(prompt, **options).text for prompt in "aabbccddee"]
    assert [reply.text for reply in asyncio.run(main())] == expected


def test_the_event_loop_runs_while_the_engine_and_the_template_do(context):
    steps, ticked = Steps(context).hold(), threading.Event()

    def slow_messages():
        assert ticked.wait(30)
        yield from user("hi")

    async def main():
        task = asyncio.ensure_future(context.astream(slow_messages(), max_tokens=1))
        await asyncio.sleep(0)
        ticked.set()
        reading = asyncio.ensure_future(anext(stream := await task))
        await asyncio.sleep(0)
        assert not reading.done()
        steps.release()
        await reading
        return stream.completion

    assert asyncio.run(main()).usage.prompt_tokens > 2


def test_an_async_stream_can_be_refused_before_it_is_read(context):
    async def main():
        with pytest.raises(llamapy.ContextFullError):
            await context.astream(tokens(513))
        with pytest.raises(llamapy.GrammarError):
            async with context.astream("a", regex="("):
                pytest.fail("it was entered")

    asyncio.run(main())


def test_cancelling_a_task_frees_its_place(model):
    context = model.context(n_seq_max=1, context_shift=True)

    async def read_all():
        async for _ in context.astream("a", **ENDLESS):
            pass

    async def main():
        for work in (context.agenerate("a", **ENDLESS), read_all()):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(work, 0.05)
        async for _ in context.astream("a", **ENDLESS):
            break
        with pytest.raises(ValueError, match="empty"):
            await anext(context.astream(""))
        return await context.agenerate("b", max_tokens=1, **GREEDY)

    assert asyncio.run(main()).tokens
    context._loop.join()


def test_context_shift_keeps_the_system_prompt_and_the_latest_turns(model):
    system = {"role": "system", "content": "Be kind."}
    messages, context, reused = [system], model.context(n_ctx=400, n_seq_max=1, context_shift=True), []
    for turn in range(30):
        messages += user(f"question {turn}")
        reply = context.generate(messages, max_tokens=5, regex="[a-z]{20}")
        cached = cached_tokens(context)[: reply.usage.prompt_tokens]
        cuts = [model.chat_tokens([system, *messages[cut:]]) for cut in range(1, len(messages), 2)]
        assert cached in cuts
        reused.append(reply.usage.cached_tokens > reply.usage.prompt_tokens - 45)
        messages.append(reply.message)
    assert sum(reused) > 20
    with pytest.raises(llamapy.ContextFullError):
        model.context(n_ctx=400).generate(messages)
    with pytest.raises(llamapy.ContextFullError):
        context.generate([system, *user("x" * 400)])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_reply_goes_on_past_the_context_when_it_shifts(tiny_file, architecture):
    model = llamapy.Model(tiny_file(architecture))
    context = model.context(n_ctx=64, n_seq_max=1, context_shift=True)
    messages = [{"role": "system", "content": "Be kind."}, *user("hi")]
    reply = context.generate(messages, max_tokens=300, logprobs=0, seed=1, ignore_eos=True)
    held = cached_tokens(context)
    assert len(reply.tokens) == 300
    assert model.detokenize(held, special=True).startswith("<|im_start|>system\nBe kind.<|im_end|>")
    assert_close(model.context().score([*held, reply.tokens[-1]]).logprobs[-1], reply.logprobs[-1].logprob)
    assert len(context.generate("a", ignore_eos=True).tokens) == 64


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_500_mixed_requests_from_32_threads_on_a_small_context(tiny_file, architecture):
    model = llamapy.Model(tiny_file(architecture))
    context = model.context(n_ctx=200, n_seq_max=6, cache_ram=2**20)

    async def cancelled(prompt, seconds):
        await asyncio.wait_for(context.agenerate(prompt, ignore_eos=True), seconds)

    def one(n):
        rng = random.Random(n)
        prompt = tokens(rng.choice([20, 60]), rng.randrange(3)) + tokens(rng.choice([1, 30, 100, 190]), n)
        try:
            match rng.randrange(6):
                case 0:
                    assert context.generate(prompt, max_tokens=rng.randrange(60)).finish_reason
                case 1:
                    with context.stream(prompt, ignore_eos=True) as stream:
                        list(itertools.islice(stream, rng.randrange(5)))
                case 2:
                    assert len(context.score(prompt).logprobs) == len(prompt) - 1
                case 3:
                    context.sequence().feed(prompt).fork().rewind(5).generate(max_tokens=9)
                case 4:
                    assert context.generate(prompt, regex="[a-c]{4}x").text.endswith("x")
                case 5:
                    asyncio.run(cancelled(prompt, rng.random() / 20))
        except (llamapy.ContextFullError, asyncio.TimeoutError) as error:
            assert len(prompt) > 200 or isinstance(error, asyncio.TimeoutError)
            return type(error)

    count = 120 if gpus() else 500  # a software GPU takes ten times as long
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(one, range(500, 500 + count * 3 // 5)))
        before = resident_mib()
        outcomes = list(pool.map(one, range(count)))
        assert resident_mib() - before < 10
    assert set(outcomes) == {None, llamapy.ContextFullError, asyncio.TimeoutError}
    assert_close(context.sequence().feed(tokens(70)).logits, fresh_logits(model, tokens(70)))


def test_threads_follow_the_quota(tmp_path):
    assert host.cpu_quota(tmp_path) == float("inf")
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert host.cpu_quota(tmp_path) == float("inf")
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert host.cpu_quota(tmp_path) == 2.5


@pytest.mark.cpu_only
def test_busy_contexts_share_the_cores(model, monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: 4)
    monkeypatch.setattr(host, "allowed_cpus", lambda: set(range(4)))
    monkeypatch.setattr(host, "busy_seconds", lambda _cpus: 0.0)  # other tests run beside this one
    context = model.context()
    context.generate("a", max_tokens=1)
    context._loop.join()
    assert context.n_threads == 4
    steps = Steps(model.context()).hold()
    context.generate("b", max_tokens=1)
    steps.release()
    assert context.n_threads == 2
    fixed = model.context(n_threads=3)
    fixed.generate("a", max_tokens=1)
    assert fixed.n_threads == 3
