"""A draft changes how many steps a reply takes, and nothing else."""

from collections import Counter

import numpy as np
import pytest
from helpers import (
    EXACT,
    GREEDY,
    Meter,
    Steps,
    assert_alike,
    assert_as_if_alone,
    assert_close,
    finish,
    fresh_logits,
    gpus,
    tokens,
    user,
)

import llamapy
from llamapy._loading.drafts import MAX_DRAFT
from llamapy._loading.step_cost import StepCost
from llamapy._loop.speculation import lengths
from llamapy._loop.speculation.lookup import LookupDrafter
from llamapy._loop.step import Limits
from llamapy._safe import handle

pytestmark = pytest.mark.on_gpus

FEW = {
    "logit_bias": dict.fromkeys(range(100, 103), 6.0),
    "ignore_eos": True,
}  # so that replies repeat themselves


def guessable(draft):
    """A draft model does not know of biases."""
    return FEW if draft == "lookup" else {"ignore_eos": True}


@pytest.fixture(params=["lookup", "the same model", "another model"])
def draft(request, tiny_file):
    if request.param == "lookup":
        return "lookup"
    return llamapy.Model(tiny_file(seed=5, layers=1) if request.param == "another model" else tiny_file())


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"seed": 3, "top_k": 0, "repeat_penalty": 1.1, "logprobs": 2},
        {"seed": 4, "stop": "cabc"},
        {"seed": 5, "regex": "([a-c]{9}, forced)*", "ignore_eos": False, "logit_bias": {0: -99, 2: -99}},
        {"seed": 6, "logits_processor": lambda tokens, logits: np.roll(logits, len(tokens) % 2)},
    ],
    ids=range(5),
)
def test_a_seed_gives_the_same_reply(model, draft, eager, options):
    options = FEW | {"max_tokens": 150} | options
    expected = model.context(draft=None, **EXACT).generate(tokens(20), **options)
    context = model.context(draft=draft, **EXACT)
    reply = context.generate(tokens(20), **options)
    assert (reply.text, reply.tokens, reply.finish_reason) == (
        expected.text,
        expected.tokens,
        expected.finish_reason,
    )
    for ours, theirs in zip(reply.logprobs or [], expected.logprobs or [], strict=True):
        assert_close([*ours.top.values()], [*theirs.top.values()], 1e-3)
        least = min(theirs.top.values())  # a token that is in only one of the two must tie with the last
        assert_close([*ours.top.values()], [theirs.top.get(token, least) for token in ours.top], 1e-3)
    assert reply.usage.accepted_tokens <= reply.usage.draft_tokens > 0 == expected.usage.draft_tokens
    whole = tokens(20) + reply.tokens
    assert_close(context.sequence().feed(whole).logits, fresh_logits(model, whole, **EXACT), 1e-3)


@pytest.mark.cpu_only  # it takes 1,200 replies
def test_the_distribution_is_the_same(model, draft, eager):
    prompt, options = [100, 101, 102, 100] * 4, guessable(draft) | {"top_k": 2, "max_tokens": 6}

    def endings(context, seeds):
        requests = [llamapy.Request(prompt, seed=seed) for seed in seeds]
        replies = list(context.generate_many(requests, **options))
        n_drafted = sum(reply.usage.draft_tokens for reply in replies)
        n_accepted = sum(reply.usage.accepted_tokens for reply in replies)
        return Counter(tuple(reply.tokens[-3:]) for reply in replies), n_drafted, n_accepted

    drafted, n_drafted, n_accepted = endings(model.context(draft=draft, n_seq_max=1), range(600))
    assert n_drafted > 400
    assert n_accepted > 400 or (draft != "lookup" and draft.n_layer == 1)  # that one only guesses
    assert_alike(drafted, endings(model.context(draft=None), range(600, 1200))[0])


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "limits", [{"n_ctx": 400, "n_ubatch": 16}, {"n_ctx": 512, "kv_unified": False}], ids=str
)
def test_in_a_batch_under_pressure(tiny_file, draft, eager, architecture, limits):
    model = llamapy.Model(tiny_file(architecture))
    options = guessable(draft) | {"temperature": 0, "max_tokens": 90, "logprobs": 0}
    prompts = [tokens(10 + 3 * seed, seed) for seed in range(5 if gpus() else 9)]
    expected = model.context(draft=None, **EXACT).generate_many(prompts, **options)
    replies = list(
        model.context(draft=draft, n_seq_max=4, **limits, **EXACT).generate_many(prompts, **options)
    )
    for each in zip(prompts, replies, expected, strict=True):
        assert_as_if_alone(model, *each)
    assert sum(reply.usage.draft_tokens for reply in replies) > 0


def test_a_context_that_shifts(model, draft, eager):
    options = FEW | {"temperature": 0, "max_tokens": 200}
    replies = [
        model.context(n_ctx=64, context_shift=True, draft=each, **EXACT).generate(tokens(9), **options)
        for each in (None, draft)
    ]
    assert replies[0].tokens == replies[1].tokens
    assert replies[1].usage.draft_tokens > 20


def test_a_draft_model_goes_on_after_a_shift(model):
    context = model.context(n_ctx=64, context_shift=True, draft=model, **EXACT)
    usage = context.generate(tokens(9), max_tokens=300, **GREEDY).usage
    assert usage.accepted_tokens > 200


def test_a_good_draft_saves_steps(model):
    context = model.context(draft=model, **EXACT)
    reply = context.generate(tokens(9), max_tokens=100, **GREEDY)
    assert reply.usage.accepted_tokens == reply.usage.draft_tokens > 70


def test_lookup_copies_on_a_real_model_and_leaves_prose_alone(smol_q8):
    text = "The ferry left at nine, and the gulls followed it past the old red lighthouse to the open sea. "
    context = smol_q8.context(draft="lookup")
    copied = context.generate(f"{text}\nAgain: {text[:46]}", max_tokens=10, temperature=0)
    assert text[46:].startswith(copied.text) and copied.usage.accepted_tokens >= 6
    assert context.generate(user("Tell me about tea."), max_tokens=40, seed=1).usage.draft_tokens < 10


def test_drafts_shorten_with_their_chance_and_with_the_load():
    def chosen(chance, n_rows, **shares):
        limits, cost = Limits(4096, 4096, 8, 512, 512, 64), StepCost(**shares)
        return lengths.draft_lengths([[chance**n for n in range(1, 16)]] * n_rows, n_rows, 0, limits, cost)

    assert chosen(0.98, 1) == [15] and chosen(0.88, 1) == [7] and chosen(0.4, 1) == [0]
    assert max(chosen(0.9, 8)) < 7 and chosen(0.4, 1, cpu=0, gpu=1) > [1]
    assert sum(chosen(1, 8)) == 64
    assert chosen(0.4, 1, cpu=0.7, gpu=0.3) == [0] and sum(chosen(1, 8, cpu=0.7, gpu=0.3)) == 31 - 8
    assert chosen(0.4, 1, cpu=0, gpu=0.3, gpu_experts=0.7, experts_used=1 / 16) == [0]


def test_one_likely_guess_does_not_slow_a_cpus_full_step():
    """Eight more tokens make a step of eight 1.6 times as long. This guess would gain under a tenth."""
    limits, guess = Limits(4096, 4096, 8, 512, 512, 64), [0.93**n for n in range(1, 16)]
    assert lengths.draft_lengths([guess, *[[]] * 7], 8, 0, limits, StepCost()) == [0] * 8
    assert lengths.draft_lengths([guess], 1, 0, limits, StepCost())[0] >= 7


def test_a_step_is_priced_by_where_the_weights_are(tiny_file, start_worker):
    path, (worker,) = tiny_file(layers=4, experts=8), llamapy.connect(start_worker().address)

    def cost(**options):
        return StepCost.of(llamapy.Model(path, devices=[worker], **options)._handle)

    on_gpu, partly, experts_out = cost(n_gpu_layers="all"), cost(n_gpu_layers=3), cost(n_cpu_moe="all")
    assert (on_gpu.cpu, on_gpu.cpu_experts, on_gpu.experts_used) == (0, 0, 2 / 8)
    assert 0.8 < partly.cpu + partly.cpu_experts < 0.9  # two layers of four, at an eighth of the speed
    assert (experts_out.cpu, experts_out.gpu_experts) == (0, 0) and experts_out.cpu_experts > 0.9
    assert 1.15 < on_gpu(4) < min(partly(4), experts_out(4)) and on_gpu(1) == 1
    assert (on_gpu.most_tokens, partly.most_tokens, experts_out.most_tokens) == (float("inf"), 31, 31)


def test_the_default_looks_up_unless_a_hook_would_see_it(model):
    options = {"max_tokens": 200, "logit_bias": {100: 50}, **GREEDY}
    assert model.context().generate(tokens(9), **options).usage.accepted_tokens > 150
    meter = Meter()
    assert model.context(hooks=meter.hooks).generate(tokens(9), **options).usage.draft_tokens == 0
    assert meter.take() == 9 + 199


def test_a_long_verbatim_run_gets_long_drafts(model, monkeypatch):
    drafts, propose = [], LookupDrafter.propose
    monkeypatch.setattr(
        LookupDrafter, "propose", lambda *given: (drafts.extend(given[2]), propose(*given))[1]
    )
    model.context().generate([100] * 60, max_tokens=300, logit_bias={100: 50}, **GREEDY)
    assert 15 < max(drafts) <= MAX_DRAFT


def test_refusals(model, tiny_file):
    for other in (tiny_file(tokenizer="spm"), tiny_file(filler=300)):
        with pytest.raises(ValueError, match="another vocabulary"):
            model.context(draft=llamapy.Model(other))
    with pytest.raises(ValueError, match="no MTP layers"):
        model.context(draft="mtp")
    with pytest.raises(ValueError, match="draft must be 'auto' or"):
        model.context(draft="small.gguf")
    padded = model.context(draft=llamapy.Model(tiny_file(filler=9)))
    assert padded.generate("a", max_tokens=20, **GREEDY).usage.draft_tokens


def test_the_draft_model_may_be_closed_first(model, path):
    before = handle.live_allocations()
    with llamapy.Model(path) as small:
        context = model.context(draft=small)
    assert context.generate("a", max_tokens=30, **GREEDY).usage.draft_tokens
    context.close()
    assert handle.live_allocations() == before
    with pytest.raises(llamapy.ClosedError):
        model.context(draft=small)


def test_a_logits_processor_sees_the_tokens_and_fails_alone(context):
    seen = []

    def counting(so_far, logits):
        seen.append(so_far.tolist())
        logits[so_far[-1] + 1] = 1e4
        return logits

    steps = Steps(context).hold()
    processors = [counting, lambda *_: 1 / 0, lambda *_: None, lambda *_: context.generate("a")]
    good, *bad = (
        context.stream([9, 20], max_tokens=3, logprobs=0, logits_processor=each) for each in processors
    )
    steps.release()
    reply = finish(good)
    assert (reply.tokens, seen) == ([21, 22, 23], [[9, 20], [9, 20, 21], [9, 20, 21, 22]])
    assert [each.logprob for each in reply.logprobs] == pytest.approx(
        context.score([9, 20, 21, 22, 23]).logprobs[1:], abs=0.02
    )
    for stream, error in zip(bad, (ZeroDivisionError, ValueError, llamapy.Error), strict=True):
        with pytest.raises(error, match=r"division|must return 262 numbers|its own context"):
            finish(stream)
