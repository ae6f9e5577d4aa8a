import asyncio
from functools import partial

import numpy as np
import pytest
from helpers import ARCHITECTURES, Steps, assert_close, fresh_logits, tokens, user

import llamapy

pytestmark = pytest.mark.on_gpus


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("n_seq_max", [2, 8])
def test_choices_share_their_prompt(tiny_file, architecture, n_seq_max):
    model, prompt = llamapy.Model(tiny_file(architecture)), tokens(100)
    choices = [tokens(length, seed) for seed, length in enumerate([1, 2, 5, 80, 3, 1, 4, 4, 4, 4, 4, 4])]
    context = model.context(n_seq_max=n_seq_max)
    steps = Steps(context)
    scores = context.score_choices(prompt, choices)
    assert steps.take() == len(prompt) + sum(len(choice) - 1 for choice in choices)
    for choice, score in zip(choices, scores, strict=True):
        assert score.tokens == choice
        assert_close(score.logprobs, model.context().score(prompt + choice).logprobs[-len(choice) :], 0.05)


def test_choices_as_text_on_a_real_model(smol):
    context = smol.context(n_ctx=256)
    scores = context.score_choices("The capital of France is", [" Berlin", " Paris", " a kind of cheese"])
    assert [smol.detokenize(score.tokens) for score in scores] == [" Berlin", " Paris", " a kind of cheese"]
    assert max(scores, key=lambda score: score.logprobs.sum()) is scores[1]
    (reply,) = context.score_choices(user("Say it."), ["<|im_end|>"])
    assert not any(map(smol.vocab.is_control, reply.tokens))


def test_bad_choices(context):
    assert context.score_choices("a", []) == []
    with pytest.raises(ValueError, match="choice 1 is empty"):
        context.score_choices("a", ["b", ""])
    with pytest.raises(ValueError, match="prompt is empty"):
        context.score_choices("", ["b"])
    with pytest.raises(llamapy.ContextFullError, match="choice 1 has 513"):
        context.score_choices("a", ["b", tokens(512)])
    with pytest.raises(TypeError, match="list of choices"):
        context.score_choices("a", "bc")


def test_a_conversation_is_scored_without_a_further_turn(model, context):
    score = context.score([*user("a"), {"role": "assistant", "content": "b"}])
    assert model.detokenize(score.tokens, special=True).endswith("assistant\nb<|im_end|>\n")


@pytest.mark.parametrize("top", [1, 3, 10**6])
def test_the_likeliest_tokens_beside_each(model, context, top):
    text = tokens(80)
    score = context.score(text, top=top)
    (choice,) = context.score_choices(text[:70], [text[70:]], top=top)
    logits = fresh_logits(model, text[:70])
    best = np.argsort(-logits)[:top]
    for found in (score.top[69], choice.top[0]):
        assert (len(found), list(found)[:3]) == (len(best), best[:3].tolist())
        assert_close(list(found.values()), logits[best] - np.log(np.exp(logits).sum()))
    assert (len(score.top), len(choice.top), context.score(text).top) == (79, 10, None)
    assert_close(asyncio.run(context.ascore(text)).logprobs, score.logprobs)
    with pytest.raises(ValueError, match="top must be from 0"):
        context.score(text, top=-1)


@pytest.mark.parametrize("tokenizer", ["gpt-2", "spm"])
def test_choices_compare_alike_wherever_the_text_is_cut(tiny_file, tokenizer):
    model = llamapy.Model(tiny_file(tokenizer=tokenizer))
    context, texts = model.context(), ["say a: the", "say a: to"]
    whole = [context.score(text).logprobs.sum() for text in texts]
    for cut in range(5, len("say a: t") + 1):
        scores = context.score_choices(texts[0][:cut], [text[cut:] for text in texts])
        assert_close(scores[0].logprobs.sum() - scores[1].logprobs.sum(), whole[0] - whole[1])
        assert scores[0].tokens == model.tokenize(texts[0])[-len(scores[0].tokens) :]


def test_a_table_is_not_taken_for_its_column_names(model, context):
    import pandas

    table, embedder = pandas.DataFrame({"text": ["a", "b"]}), model.embedder()
    for use in (
        embedder.embed,
        embedder.count_tokens,
        context.generate_many,
        partial(context.score_choices, "a"),
    ):
        with pytest.raises(TypeError, match=r'DataFrame would give only its names.*table\["text"\]'):
            use(table)
    assert (
        len(embedder.embed(table["text"]))
        == len(list(context.generate_many(table["text"], max_tokens=1)))
        == 2
    )
