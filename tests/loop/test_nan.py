"""A NaN fails the request that brought it, and no other, though attention spreads it through the cache."""

import asyncio

import numpy as np
import pytest
from helpers import EXACT, GREEDY, Steps, assert_close, finish, fresh_logits, tokens

import llamapy

pytestmark = pytest.mark.on_gpus

BAD = 260  # an ordinary token, which `tokens` never makes
SPOILED = [*tokens(20, 9), BAD, 5, 6]
OPTIONS = {"max_tokens": 12, "logit_bias": {BAD: -np.inf}, **GREEDY}


@pytest.fixture(params=["llama", "mamba", "lfm2"])
def model(request, tiny_file):
    return llamapy.Model(tiny_file(request.param, nan_token=BAD))


@pytest.mark.parametrize(
    "use",
    [
        lambda context: context.generate(SPOILED),
        lambda context: context.generate(SPOILED, logits_processor=lambda _, logits: np.nan_to_num(logits)),
        lambda context: context.generate(tokens(5), logit_bias={BAD: 100}, ignore_eos=True),
        lambda context: context.score(SPOILED),
        lambda context: context.sequence().feed(SPOILED),
    ],
    ids=["prompt", "processor", "sampled", "score", "feed"],
)
def test_later_requests_are_right(model, use):
    context = model.context(**EXACT)
    earlier = context.sequence().feed(tokens(70, 1))
    with pytest.raises(llamapy.Error, match="not numbers"):
        use(context)
    assert_close(earlier.feed([5]).logits, fresh_logits(model, [*tokens(70, 1), 5], **EXACT))
    assert (
        context.generate(SPOILED[:20], **OPTIONS).tokens
        == model.context(**EXACT).generate(SPOILED[:20], **OPTIONS).tokens
    )


@pytest.mark.parametrize("n_ubatch", [8, 512])
@pytest.mark.parametrize("flash_attn", [False, True, "auto"])
def test_those_that_shared_its_step_are_run_again(model, n_ubatch, flash_attn):
    """In slices of 8, the NaN comes long before the end of its prompt. A seed shows a step sampled twice."""
    prompts = [tokens(3, 1), SPOILED + tokens(60), tokens(30, 2)]
    options = OPTIONS | {"max_tokens": 40, "temperature": 0.1, "top_k": 2, "seed": 1}
    sizes = {"n_ubatch": n_ubatch, "n_seq_max": 4, **EXACT, "flash_attn": flash_attn}
    expected = [model.context(**sizes).generate(prompts[index], **options).tokens for index in (0, 2)]
    context = model.context(**sizes)
    steps = Steps(context).hold()
    first, spoiled, last = (context.stream(prompt, **options) for prompt in prompts)
    steps.release()
    assert [finish(first).tokens, finish(last).tokens] == expected
    with pytest.raises(llamapy.Error, match="not numbers"):
        finish(spoiled)


def test_a_nan_in_a_burst_costs_the_other_reply_nothing(model):
    options = OPTIONS | {"max_tokens": 30, "temperature": 0.1, "top_k": 2, "seed": 1}
    expected = model.context(**EXACT).generate(tokens(3, 1), **options).tokens
    context = model.context(draft=None, **EXACT)
    steps = Steps(context).hold()
    sound = context.stream(tokens(3, 1), **options)
    # It says three other tokens, once each, and then the bad one.
    bias = {5: 400, 6: 300, 7: 200, BAD: 100}
    spoiled = context.stream([9], logit_bias=bias, presence_penalty=500, **GREEDY)
    steps.release()
    assert finish(sound).tokens == expected
    with pytest.raises(llamapy.Error, match="not numbers"):
        finish(spoiled)


def test_idle_conversations_keep_their_cache(model):
    context, chats = model.context(n_seq_max=3, **EXACT), [tokens(80, seed) for seed in range(4)]
    for chat in chats:
        context.generate(chat, max_tokens=1)
    with pytest.raises(llamapy.Error, match="not numbers"):
        context.generate(SPOILED)
    assert [context.generate([*chat, 5], max_tokens=1).usage.cached_tokens for chat in chats] == [80] * 4


def test_a_nan_from_a_cancelled_prompt_fails_nobody(model):
    def cancel(*_):
        streams[0].close()

    streams, ready = [], {"l_out-0": lambda *_: streams and cancel()}
    context = model.context(n_ubatch=8, hooks=ready, **EXACT)
    steps = Steps(context).hold()
    streams.append(context.stream([BAD, *tokens(90)]))
    steps.release()
    context._loop.join()
    assert_close(context.sequence().feed([7]).logits, fresh_logits(model, [7], **EXACT))


def test_a_draft_model_that_met_a_nan_drafts_again(tiny_file):
    small = llamapy.Model(tiny_file(nan_token=BAD))
    context = llamapy.Model(tiny_file()).context(draft=small, **EXACT)
    assert context.generate(SPOILED, **OPTIONS).usage.accepted_tokens == 0
    assert context.generate(tokens(4), **OPTIONS).usage.accepted_tokens > 0


@pytest.mark.parametrize(("architecture", "nan_token", "word"), [("llama", BAD, "the"), ("bert", 56, "z")])
def test_embeddings_that_shared_its_batch_are_right(tiny_file, architecture, nan_token, word):
    embedder = llamapy.Model(tiny_file(architecture, nan_token=nan_token)).embedder(
        flash_attn=False, n_ctx=64
    )
    expected = embedder.embed("a b")

    async def together():
        with embedder._loop._starting:  # so that the loop cannot begin before all have come
            requests = [embedder._texts(text, embedder._lengths(None), "") for text in ("a b", word, "a b")]
            outputs = [embedder._arun(request, None) for request in requests]
            results = asyncio.gather(*outputs, return_exceptions=True)
            await asyncio.sleep(0)
        return await results

    first, spoiled, last = asyncio.run(together())
    assert isinstance(spoiled, llamapy.Error)
    for vector in (first, last, embedder.embed("a b")):
        assert_close(vector / np.linalg.norm(vector), expected)
