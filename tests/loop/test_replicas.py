"""One context over several copies of the weights, on two GPUs if there are any, and else on two workers."""

import asyncio
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import (
    EXACT,
    GREEDY,
    assert_close,
    finish,
    fresh_logits,
    gpus,
    noise,
    script,
    shown,
    tokens,
    wait_until,
    workers,
)

import llamapy
from llamapy._loading.resizable import ResizableContext
from llamapy._loop.replicas.choice import Standing, choose
from llamapy._safe.handle import live_allocations
from llamapy._safe.model import ModelHandle

pytestmark = pytest.mark.on_gpus

SMALL = {"n_ctx": 64, "n_seq_max": 1, "n_threads": 1}


@pytest.fixture(scope="module")
def pair(request):
    if len(gpus()) > 1:
        yield gpus()[:2]
        return
    request.getfixturevalue("rpc")
    with workers() as devices:
        yield devices


@pytest.fixture
def twice(pair, path):
    with llamapy.Model(path, devices=pair, replicas=2) as model:
        yield model


def held(context):
    """The tokens in each replica's cache."""
    for loop in context._loops:
        loop.join()
    return [loop.usage.tokens for loop in context._loops]


def test_each_gpu_gets_a_whole_copy(twice, pair, path):
    a, b = (device.name for device in pair)
    placement, alone = twice.placement, llamapy.Model(path, devices=pair[:1]).placement
    assert [each.layers for each in placement.replicas] == [(a,) * 3, (b,) * 3]
    assert placement.bytes == {a: alone.bytes[a], b: alone.bytes[a], "CPU": 2 * alone.bytes["CPU"]}
    assert placement.summary == f"3 on {a}; 3 on {b}"
    assert [line for line in str(placement).splitlines() if "replica" in line] == ["replica 0", "replica 1"]
    estimate = llamapy.estimate(path, devices=pair, replicas=2, n_ctx=256)
    with twice.context(n_ctx=256) as context:
        assert (context.n_ctx, context.max_length, context.cache_usage.capacity) == (256, 256, 512)
        assert estimate.keys() == context.memory.keys() == {a, b, "CPU"}
        for name in (a, b):
            assert estimate[name].total == pytest.approx(context.memory[name].total, rel=0.1)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("split", "counts"), [(None, [4, 4]), ([3, 1], [6, 2])])
def test_four_workers_hold_two_replicas_of_two_each(rpc, tiny_file, split, counts):
    deep = tiny_file(layers=7, width=256)
    with (
        workers(*[None] * 4) as four,
        llamapy.Model(deep, devices=four, replicas=2, tensor_split=split) as model,
    ):
        for replica, group in zip(model.placement.replicas, (four[:2], four[2:]), strict=True):
            assert [replica.layers.count(device.name) for device in group] == counts
        with model.context() as context:
            found = [context.sequence().feed(tokens(9, seed)).logits for seed in range(2)]
            assert held(context) == [9, 9]
    with llamapy.Model(deep, n_gpu_layers=0) as on_cpu:
        assert_close(found, [fresh_logits(on_cpu, tokens(9, seed)) for seed in range(2)])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"replicas": 3}, "needs a GPU for each, but there are 2"),
        ({"n_gpu_layers": 0}, "contexts share the CPU"),
        ({"tensor_overrides": {"ffn_up": 0}}, "can only keep tensors on the CPU"),
        ({"tensor_split": [3, 1]}, "2 shares, but there are 1"),
        ({"vocab_only": True}, "no weights to place"),
    ],
    ids=str,
)
def test_replicas_are_honoured_or_refused(pair, path, options, reason):
    with pytest.raises(llamapy.DeviceError, match=reason):
        llamapy.Model(path, devices=pair, **{"replicas": 2} | options)


def test_the_cpu_has_no_replicas(path):
    with pytest.raises(llamapy.DeviceError, match="needs a GPU for each, but there are 0"):
        llamapy.Model(path, devices=[], replicas=2)


def test_if_one_copy_or_context_fails_none_is_left(twice, pair, path, monkeypatch):
    gc.collect()
    before = live_allocations()
    with pytest.raises(llamapy.LoadError, match="cancelled") as kept:  # its traceback would hold them
        llamapy.Model(path, devices=pair, replicas=2, progress=lambda fraction: fraction < 0.6)
    assert live_allocations() == before

    def failing(kind):
        made, real = itertools.count(), kind.__init__

        def init(self, *arguments, **options):
            if not options.get("dry") and next(made):
                raise llamapy.DeviceError("no room")
            real(self, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", init)

    for kind, use in (
        (ModelHandle, lambda: llamapy.Model(path, devices=pair, replicas=2)),
        (ResizableContext, twice.context),
    ):
        failing(kind)
        with pytest.raises(llamapy.DeviceError, match="no room") as kept:
            use()
        assert live_allocations() == before, kept


@pytest.mark.parametrize("how", ["replicas", "side by side"])
def test_500_requests_from_8_threads_equal_their_solo_runs(pair, path, how):
    def reply(number):
        with models[number % len(models)].context(**SMALL) as context:
            prompts = [tokens(6, (number + turn) % 10) for turn in range(2)]
            replies = context.generate_many(prompts, max_tokens=4, cache_prompt=False, **GREEDY)
            return [each.tokens for each in replies]

    layouts = [{"devices": pair, "replicas": 2}] if how == "replicas" else [{"devices": [d]} for d in pair]
    models = [llamapy.Model(path, **layout) for layout in layouts]
    with llamapy.Model(path, devices=pair[:1]) as solo, solo.context(**SMALL) as context:
        each = [context.generate(tokens(6, n), max_tokens=4, cache_prompt=False, **GREEDY) for n in range(10)]
    with ThreadPoolExecutor(8) as pool:
        assert (
            list(pool.map(reply, range(250)))
            == [[each[n].tokens, each[(n + 1) % 10].tokens] for n in range(10)] * 25
        )
    for model in models:
        model.close()


@pytest.mark.parametrize("how", ["replicas", "side by side"])
def test_two_devices_compute_at_once(pair, path, how):
    """Each graph waits, half done, until the other is too."""
    meeting = threading.Barrier(2, timeout=20)
    options = {"hooks": {"l_out-0": lambda *_: meeting.wait()}}
    if how == "replicas":
        contexts = [llamapy.Model(path, devices=pair, replicas=2).context(**options)] * 2
    else:
        contexts = [llamapy.Model(path, devices=[device]).context(**options) for device in pair]
    streams = [each.stream(tokens(5, n), max_tokens=3, **GREEDY) for n, each in enumerate(contexts)]
    assert [len(finish(stream).tokens) for stream in streams] == [3, 3]


def test_unrelated_requests_are_spread_and_second_turns_find_their_cache(twice):
    with twice.context(n_ctx=512) as context:
        prompts = [tokens(20, seed) for seed in range(8)]
        streams = [context.stream(prompt, max_tokens=4, run_ahead=False, **GREEDY) for prompt in prompts]
        turns = [prompt + finish(each).tokens + [9] for prompt, each in zip(prompts, streams, strict=True)]
        assert held(context) == [4 * 23, 4 * 23]
        with ThreadPoolExecutor(8) as pool:
            order = [turns[n] for n in (0, 2, 4, 6, 7, 5, 3, 1)]
            replies = pool.map(lambda turn: context.generate(turn, max_tokens=2, **GREEDY), order)
            assert [reply.usage.cached_tokens for reply in replies] == [23] * 8


@pytest.mark.parametrize(
    ("replicas", "expected"),
    [
        ([Standing(1, 0), Standing(0, 9)], 1),
        ([Standing(0, 9), Standing(0, 1)], 1),  # the one that was used less lately
        ([Standing(1, 0, 10), Standing(0, 0, 2)], 1),  # too little to matter
        ([Standing(7, 0, 500), Standing(0, 0, 20)], 0),  # its own conversation
        ([Standing(8, 0, 500), Standing(0, 0, 20)], 1),  # which would have to queue
        ([Standing(20, 0, 500), Standing(15, 0, 20)], 0),  # as it would on the other
        ([Standing(1, 0, 40, 40), Standing(0, 0)], 1),  # a template's opening
        ([Standing(4, 0, 0, 2000), Standing(0, 0)], 0),  # a long system prompt
        ([Standing(5, 0, 0, 2000), Standing(0, 0)], 1),
        ([Standing(5, 0, 2003, 2000), Standing(4, 0, 2000, 2000)], 1),  # that both have
        ([Standing(9, 0, 900), Standing(1, 0, 800), Standing(0, 0)], 1),
    ],
)
@pytest.mark.cpu_only
def test_a_request_goes_to_its_prefix_unless_that_replica_is_much_busier(replicas, expected):
    assert choose(replicas, 8) == expected


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("store", ["ram", "disk"])
def test_an_evicted_conversation_comes_back_on_the_other_replica(
    pair, tiny_file, tmp_path, architecture, store
):
    options = {"n_ctx": 256, "n_seq_max": 1} | (
        {"cache_dir": tmp_path, "cache_ram": 0} if store == "disk" else {}
    )
    with llamapy.Model(tiny_file(architecture), devices=pair, replicas=2) as model:
        with model.context(**options) as context:
            chat = tokens(100, 1)
            chat += [*context.generate(chat, max_tokens=2, **GREEDY).tokens, 9]
            for seed in (2, 3):  # the second evicts it from the first replica
                context.generate(tokens(10 * seed, seed), max_tokens=1)
            assert (held(context), context.cache_usage.evictions) == ([30, 20], 1)
            reply = context.generate(chat, max_tokens=1, logprobs=0, **GREEDY)
            assert (reply.usage.cached_tokens, held(context)) == (101, [30, 103])
        logits = fresh_logits(model, chat).astype(np.float64)
    expected = logits[reply.tokens[0]] - np.log(np.exp(logits).sum())
    assert_close(reply.logprobs[0].logprob, expected, 0.04)


def test_a_sequence_and_its_forks_stay_together(twice, tmp_path):
    with twice.context(n_ctx=256) as context:
        first = context.sequence().feed([5, 6])
        forks = [first.fork().feed([7 + n]) for n in range(4)]
        assert held(context) == [6, 0]
        forks[0].save(tmp_path / "saved")
        loaded = context.load(tmp_path / "saved")
        assert held(context) == [6, 3]
        assert_close(loaded.feed([9]).logits, forks[0].feed([9]).logits)
        context.score_choices([20, 21], [[1, 2], [3, 4], [5, 6], [7, 8]])
        assert held(context) == [7, 4 + 6] or held(context) == [7 + 6, 4]


def test_sleep_and_the_disk_cover_every_replica(twice, pair, tmp_path):
    chats = [tokens(80, seed) for seed in range(2)]

    def reused(context):
        return [context.generate([*chat, 9], max_tokens=1).usage.cached_tokens for chat in chats]

    with twice.context(n_ctx=256, cache_dir=tmp_path) as context:
        assert (reused(context), held(context)) == ([0, 0], [81, 81])
        context.flush()
        assert len(list(tmp_path.iterdir())) == 2
        context.sleep()
        assert [context.memory[device.name].cache for device in pair] == [0, 0]
        assert reused(context) == [80, 80]
    with (
        llamapy.Model(twice.path, devices=pair[1:]) as one,
        one.context(n_ctx=256, cache_dir=tmp_path) as context,
    ):
        assert reused(context) == [80, 80]


def on_each(context):
    """The logits after one prompt, from each replica."""
    before, found = held(context), [context.sequence().feed([5, 6, 7]).logits for _ in range(2)]
    assert all(count >= 3 for count in held(context)), before
    return found


def test_adapters_change_on_every_replica_or_on_none(twice, path, adapter_paths, monkeypatch):
    with llamapy.Model(path, n_gpu_layers=0) as one:
        expected = [fresh_logits(one, [5, 6, 7], adapters=[one.adapter(each)]) for each in adapter_paths]
    first, second = map(twice.adapter, adapter_paths)
    with twice.context(adapters=[first], n_ctx=64) as context:
        assert_close(on_each(context), [expected[0]] * 2)
        context.sleep()

        def no_room():
            raise llamapy.DeviceError("no room")

        with monkeypatch.context() as patch:
            patch.setattr(context._loops[1]._resizable, "wake", no_room)
            with pytest.raises(llamapy.DeviceError, match="no room"):
                context.set_adapters([second])
        assert context.adapters == {first: 1}
        assert_close(on_each(context), [expected[0]] * 2)
        context.set_adapters([second])
        assert_close(on_each(context), [expected[1]] * 2)


def test_one_projector_serves_every_replica(seeing, pair):
    chats = [shown(f"{word} " * 9, noise(seed, 20, 20)) for seed, word in enumerate(["a", "b"])]
    with seeing(load={"devices": pair, "replicas": 2}) as model, model.context() as context:
        assert [each.projector for each in model.placement.replicas] == [pair[0].name, None]
        found = [context.sequence().feed(chat).logits for chat in chats]
        assert all(held(context))
    with seeing(load={"devices": pair[:1]}) as one:
        assert_close(found, [fresh_logits(one, chat) for chat in chats])


@pytest.mark.parametrize("draft", ["lookup", "one copy", "two copies", "mtp"])
def test_every_replica_drafts(pair, path, mtp_file, draft):
    file = mtp_file() if draft == "mtp" else path
    if draft == "mtp" and not llamapy.Model(file, n_gpu_layers=0)._handle.has_mtp:
        pytest.skip("this engine cannot draft with MTP layers")
    if "cop" in draft:
        draft = llamapy.Model(path, devices=pair, replicas=1 if draft == "one copy" else 2)
    prompts = [tokens(6, seed) * 4 for seed in range(2)]
    with llamapy.Model(file, devices=pair, replicas=2) as model:
        with model.context(n_ctx=128, draft=None, **EXACT) as context:
            expected = [context.generate(each, max_tokens=40, **GREEDY).tokens for each in prompts]
        with model.context(n_ctx=128, draft=draft, **EXACT) as context:
            replies = [context.generate(each, max_tokens=40, **GREEDY) for each in prompts]
            assert all(held(context))
    assert [reply.tokens for reply in replies] == expected
    assert all(loop.drafter for loop in context._loops)
    assert draft == "lookup" or all(reply.usage.draft_tokens for reply in replies)


def test_an_embedder_spreads_its_texts(pair, tiny_file):
    file, texts, seen = tiny_file("bert"), [f"text {'a' * count}" for count in range(11)], []
    with llamapy.Model(file, n_gpu_layers=0) as one:
        expected = one.embedder().embed(texts)
    with llamapy.Model(file, devices=pair, replicas=2) as model, model.embedder() as embedder:
        counts = [0, 0]
        for number, loop in enumerate(embedder._loops):

            def counted(texts, n_threads, number=number, evaluate=loop._evaluate):
                counts[number] += len(texts)
                return evaluate(texts, n_threads)

            loop._evaluate = counted
        assert_close(embedder.embed(texts, progress=seen.append), expected, 0.005)
        assert (counts, seen[-1], sorted(seen)) == ([6, 5], 1, seen)
        assert_close(asyncio.run(embedder.aembed(texts[:3])), expected[:3], 0.005)


def test_a_cancel_reaches_its_replica(twice):
    with twice.context(n_ctx=64, context_shift=True) as context:
        streams = [context.stream(tokens(4, seed), max_tokens=10**9, **GREEDY) for seed in range(2)]
        streams[1].close()
        wait_until(lambda: [loop.n_open for loop in context._loops] == [1, 0])
        assert next(streams[0]).finish_reason is None


def test_a_processor_cannot_use_its_context_but_each_replicas_may_close_it(twice):
    context, meeting = twice.context(n_ctx=64), threading.Barrier(2, timeout=20)
    for use in (lambda: context.generate("b"), context.sleep, lambda: context.set_adapters(None)):
        with pytest.raises(llamapy.Error, match="cannot use its own context"):
            context.generate("a", logits_processor=lambda *_, use=use: use())

    def close(_tokens, logits):
        meeting.wait()
        context.close()
        return logits

    for stream in [context.stream(tokens(4, seed), logits_processor=close) for seed in range(2)]:
        with pytest.raises(llamapy.ClosedError):
            finish(stream)
    wait_until(lambda: all(loop.context.closed for loop in context._loops))


def test_any_order_of_closing(pair, path, adapter_paths):
    gc.collect()
    before = live_allocations()
    for order in itertools.permutations(range(4)):
        model = llamapy.Model(path, devices=pair, replicas=2)
        adapter = model.adapter(adapter_paths[0])
        context, embedder = model.context(adapters=[adapter], **SMALL), model.embedder(n_ctx=16)
        for index in order:
            (model, adapter, context, embedder)[index].close()
            assert context.closed or len(on_each(context)) == 2
        assert live_allocations() == before, order


@pytest.mark.cpu_only
def test_exit_while_every_replica_is_busy(start_worker, path, tmp_path):
    source = """
        devices = [llamapy.connect(address)[0] for address in sys.argv[3:]]
        context = llamapy.Model(path, devices=devices, replicas=2).context(cache_dir=sys.argv[2])
        for token in (5, 6):
            context.generate([token] * 80, max_tokens=1)
        streams = [context.stream([token], ignore_eos=True) for token in (7, 8)]
        next(streams[0]), next(streams[1])
    """
    script(source, path, tmp_path, start_worker().address, start_worker().address)
    assert len(list(tmp_path.iterdir())) >= 2
