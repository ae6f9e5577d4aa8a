"""Drafts on hybrid and recurrent models, whose state the engine steps back, and drafts from MTP layers."""

import math

import numpy as np
import pytest
from helpers import EXACT, GREEDY, Steps, assert_close, finish, fresh_logits, tokens

import llamapy
from llamapy._loading import measuring
from llamapy._safe import context_params, handle

pytestmark = pytest.mark.on_gpus

OPTIONS = {"max_tokens": 80, **GREEDY}


def counts(*replies):
    return sum(each.usage.accepted_tokens for each in replies), sum(
        each.usage.draft_tokens for each in replies
    )


def assert_partly_right(*replies):
    n_accepted, n_drafted = counts(*replies)
    assert 0 < n_accepted < n_drafted


def misleading(model, seed):
    """A prompt that holds most of its own reply, so that lookup is right at times and wrong at others."""
    reply = model.context(draft=None).generate(tokens(5, seed), max_tokens=24, **GREEDY).tokens
    reply[6::7] = [50] * len(reply[6::7])
    return tokens(5, seed) + reply + tokens(5, seed)


@pytest.fixture(params=["qwen35", "lfm2", "mamba"])
def recurrent(request, tiny_file, mtp_file):
    model = llamapy.Model(mtp_file("none") if request.param == "qwen35" else tiny_file(request.param))
    try:
        model.context(draft="lookup").close()
    except ValueError as error:
        assert request.param != "qwen35" and "recurrent state back" in str(error)
        assert model.context().generate([5] * 40, **OPTIONS).usage.draft_tokens == 0
        pytest.skip("the engine cannot step this architecture back")
    return model


@pytest.mark.parametrize("method", ["lookup", "model"])
@pytest.mark.parametrize("n_requests", [1, 3])
def test_recurrent_state_steps_back(recurrent, eager, method, n_requests):
    # A draft model does not know of the penalty or the biases, and so is wrong at times.
    options = OPTIONS | {"logit_bias": dict.fromkeys(range(100, 103), 2.0), "repeat_penalty": 1.1}
    prompts = [misleading(recurrent, seed) for seed in range(n_requests)]
    expected = recurrent.context(draft=None, **EXACT).generate_many(prompts, **options)
    context = recurrent.context(draft="lookup" if method == "lookup" else recurrent, **EXACT)
    replies = list(context.generate_many(prompts, **options))
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert_partly_right(*replies)
    whole = prompts[0] + replies[0].tokens
    assert_close(context.sequence().feed(whole).logits, fresh_logits(recurrent, whole, **EXACT), 1e-3)


def test_the_state_for_stepping_back_is_in_the_plan(mtp_file):
    def cache(memory):
        return sum(each.cache for each in memory.values())

    path = mtp_file("none")
    planned = {draft: cache(llamapy.estimate(path, n_ctx=256, draft=draft)) for draft in (None, "lookup")}
    assert planned[None] < planned["lookup"]
    assert planned["lookup"] == pytest.approx(
        cache(llamapy.Model(path).context(n_ctx=256, draft="lookup").memory), 0.05
    )


@pytest.mark.parametrize("where", ["inside", "beside"])
@pytest.mark.parametrize(
    "limits", [{}, {"n_ctx": 1024, "kv_unified": False}, {"n_ctx": 256, "n_ubatch": 16}], ids=str
)
def test_mtp_changes_no_token(hybrid, mtp_file, eager, where, limits):
    model = hybrid if where == "inside" else llamapy.Model(mtp_file("none"))
    draft = "mtp" if where == "inside" else llamapy.Model(mtp_file("alone"))
    prompts = [tokens(10 + 7 * seed, seed) for seed in range(5)]
    expected = model.context(draft=None, **EXACT).generate_many(prompts, **OPTIONS)
    replies = list(
        model.context(draft=draft, n_seq_max=3, **limits, **EXACT).generate_many(prompts, **OPTIONS)
    )
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert_partly_right(*replies)
    assert counts(*replies)[0] > 0.3 * counts(*replies)[1]


def second_turn(model, between, **options):
    """The tokens of a second turn, and the drafts for it.

    They depend on all that the MTP layers have cached.
    """
    context = model.context(draft="mtp", n_seq_max=3, **EXACT | options)
    first = tokens(70) + context.generate(tokens(70), max_tokens=20, **GREEDY).tokens
    between(context, first)
    drafter, drafts = context._loop.drafter, []
    propose = drafter.propose
    drafter.propose = lambda *given: drafts.append(propose(*given)) or drafts[-1]
    reply = context.generate(first + tokens(9, 3), **OPTIONS)
    assert reply.usage.cached_tokens >= len(first) - 1
    assert_partly_right(reply)
    return reply.tokens, drafts


def fork_aside(context, first):
    trunk = context.sequence().feed(first)
    trunk.fork().feed([7, 8]).generate(max_tokens=5)


BETWEEN = {
    "eviction": lambda context, _: [context.generate(tokens(20, seed), max_tokens=2) for seed in (5, 6, 7)],
    "a fork": fork_aside,
    "growth": lambda context, _: context.generate(tokens(4500, 9), max_tokens=1),
    "sleep": lambda context, _: context.sleep(),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_the_mtp_cache_follows_its_sequence(hybrid, eager, between):
    assert second_turn(hybrid, BETWEEN[between]) == second_turn(hybrid, lambda *_: None)


def test_the_mtp_cache_follows_its_sequence_to_another_id(hybrid, eager):
    def drafts_beside(others, **options):
        context = hybrid.context(draft="mtp", n_seq_max=4, **EXACT, **options)
        steps = Steps(context).hold()
        streams = [context.stream(prompt, max_tokens=2) for prompt in others]
        last = context.stream(tokens(400), max_tokens=2, **GREEDY)
        steps.release()
        first = tokens(400) + finish(last).tokens
        list(map(finish, streams))
        context._loop._scheduler._layouts._wasted = math.inf  # so that it is moved to the front
        reply = context.generate(first + tokens(9, 3), **OPTIONS)
        return (reply.tokens, counts(reply)), context._loop._scheduler.cache.slots[0].length

    others = [tokens(400, seed) for seed in (1, 2)]
    moved, unmoved = drafts_beside(others, cache_ram=0), drafts_beside(others, kv_unified=True)
    assert moved[0] == unmoved[0] and moved[1] > 480 > unmoved[1]


@pytest.mark.parametrize("draft", ["mtp", "lookup", "model"])
def test_drafts_give_way_before_a_prompt_is_refused(hybrid, eager, monkeypatch, draft):
    def held(context):
        return sum(each.cache + each.compute for each in context.memory.values())

    monkeypatch.setattr(context_params, "INITIAL_N_CTX", 256)
    options, long = {"n_ubatch": 64, "kv_unified": True, **EXACT}, tokens(500, 1)
    plain = hybrid.context(draft=None, **options)
    expected = plain.generate(long, max_tokens=4, **GREEDY).tokens
    context = hybrid.context(draft=hybrid if draft == "model" else draft, **options)
    short = misleading(hybrid, 0) * 2
    assert context.generate(short, **OPTIONS).usage.draft_tokens

    def fits_after(needed, released, _layout):
        """There is memory for the larger cache, but not for what the drafts need beside it."""
        drafter = sum(each.total for each in context._loop.drafter.memory.values())
        is_counted = sum(released.values()) > sum(measuring.own_bytes(context._loop.context).values())
        return sum(needed.values()) + (0 if is_counted else drafter) <= held(plain)

    with monkeypatch.context() as patched:
        patched.setattr(measuring, "fits_after", fits_after)
        reply = context.generate(long, max_tokens=4, **GREEDY)
    assert (reply.tokens, reply.usage.draft_tokens, held(context)) == (expected, 0, held(plain))
    again = context.generate(short, **OPTIONS)
    assert again.usage.cached_tokens > 0 and again.usage.draft_tokens == 0

    context.set_adapters(None)  # which empties the cache
    context.sleep()
    assert context.generate(short, **OPTIONS).usage.draft_tokens


def test_mtp_goes_on_after_a_shift(hybrid, eager):
    plain, drafted = (
        hybrid.context(n_ctx=64, context_shift=True, draft=each, **EXACT).generate(
            tokens(9), max_tokens=300, **GREEDY
        )
        for each in (None, "mtp")
    )
    assert drafted.tokens == plain.tokens
    assert drafted.usage.accepted_tokens > 0.75 * (64 - 9), "more than can be accepted before the first shift"


def test_a_sequence_is_saved_as_of_its_last_accepted_token(hybrid, eager, tmp_path):
    context = hybrid.context(draft="mtp", **EXACT)
    for length in range(5, 12):
        sequence = context.sequence().feed(tokens(9, length))
        sequence.generate(max_tokens=length, **GREEDY)
        sequence.save(tmp_path / "saved")
        expected = fresh_logits(hybrid, [*sequence.tokens, 5], **EXACT)
        for each in (sequence.fork(), hybrid.context(**EXACT).load(tmp_path / "saved")):
            assert_close(each.feed([5]).logits, expected, 1e-3)


def test_mtp_is_in_the_plan_and_is_freed(hybrid, mtp_file):
    before = handle.live_allocations()
    with hybrid.context(n_ctx=2048, draft="mtp") as context:
        held, planned = (
            np.sum([(each.cache, each.compute) for each in memory.values()])
            for memory in (context.memory, llamapy.estimate(mtp_file(), n_ctx=2048, draft="mtp"))
        )
        assert planned == pytest.approx(held, 0.05)
    assert handle.live_allocations() == before


def test_the_default_uses_mtp_only_off_the_cpu(hybrid, mtp_file, start_worker):
    expected = hybrid.context(**EXACT).generate(tokens(9), max_tokens=20, **GREEDY)
    with (
        llamapy.Model(mtp_file(), devices=llamapy.connect(start_worker().address)) as remote,
        remote.context(**EXACT) as context,
    ):
        reply = context.generate(tokens(9), max_tokens=20, **GREEDY)
    assert hybrid.context()._loop.drafter is None
    assert reply.tokens == expected.tokens and reply.usage.accepted_tokens > 0


def test_mtp_layers_alone_do_not_generate(hybrid, mtp_file):
    with pytest.raises(llamapy.Error, match="only MTP layers"):
        llamapy.Model(mtp_file("alone")).context()


def test_layers_that_the_engine_cannot_run_are_passed_over_unless_asked_for(tiny_file):
    model = llamapy.Model(tiny_file("glm4"))
    assert model.context().generate("a", max_tokens=3, **GREEDY).tokens
    with pytest.raises((ValueError, llamapy.Error), match="MTP"):
        model.context(draft="mtp")


def test_an_older_engine_says_that_it_has_no_mtp(mtp_file, has_mtp):
    if has_mtp:
        pytest.skip("this engine has MTP")
    with pytest.raises(ValueError, match="too old"):
        llamapy.Model(mtp_file()).context(draft="mtp")
