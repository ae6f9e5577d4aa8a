import inspect
import math
import pydoc

import numpy as np
import pytest
from helpers import ARCHITECTURES, EXACT, GREEDY, Meter, assert_close, fresh_logits, tokens, user

import llamapy

LLAMA = [bytes([byte]) for byte in "🦙歪é".encode()]


def test_generate_is_stream_joined(context):
    whole = context.generate("the", seed=3, max_tokens=40, ignore_eos=True)
    stream = context.stream("the", seed=3, max_tokens=40, ignore_eos=True)
    with pytest.raises(llamapy.Error, match="not been read"):
        _ = stream.completion
    chunks = list(stream)
    assert "".join(chunk.text for chunk in chunks) == whole.text == str(stream.completion)
    assert [token for chunk in chunks for token in chunk.tokens] == whole.tokens
    assert [chunk.finish_reason for chunk in chunks] == [None] * 39 + ["length"]
    assert whole.usage == llamapy.Usage(prompt_tokens=1, cached_tokens=0, completion_tokens=40)
    assert whole.timings.prompt > 0 < whole.timings.generation
    assert list(stream) == []


def test_every_form_of_prompt(model, context):
    ids = model.chat_tokens(user("hi"))
    forms = [user("hi"), ids, tuple(ids), np.array(ids), model.detokenize(ids, special=True)]
    assert len({tuple(context.generate(form, max_tokens=8, **GREEDY).tokens) for form in forms}) == 1
    for wrong in (None, 5, b"hi", user("hi")[0], ["hi"], [1.5], [True], np.array([[4, 5]])):
        with pytest.raises(TypeError):
            context.generate(wrong)


@pytest.mark.parametrize("limit", range(len(LLAMA) + 2))
def test_no_chunk_splits_a_character(reciting, limit):
    context = reciting(*LLAMA)
    chunks = list(context.stream("a", max_tokens=limit))
    expected = b"".join(LLAMA[:limit]).decode(errors="replace")
    assert "".join(chunk.text for chunk in chunks) == context.generate("a", max_tokens=limit).text == expected
    assert not any("\ufffd" in chunk.text for chunk in chunks[:-1])
    assert chunks[-1].finish_reason == ("stop" if limit > len(LLAMA) else "length")


@pytest.mark.parametrize(
    ("stop", "text"), [("ND t", "one E"), (["zzz", "END"], "one "), ("o", ""), ("two!", "one END two")]
)
def test_stop_strings(reciting, stop, text):
    stream = reciting(b"one", b" EN", b"D", b" two").stream("a", stop=stop)
    assert "".join(chunk.text for chunk in stream) == text
    assert stream.completion.finish_reason == "stop"


def test_control_tokens_are_left_out_but_can_stop(reciting):
    context = reciting(b"x", "<|im_start|>", b"y")
    assert context.generate("a").text == "xy"
    assert context.generate("a", stop="<|im_start|>").text == "x"


def test_lengths(model):
    context = model.context(n_ctx=40)
    with pytest.raises(llamapy.ContextFullError, match=r"41 tokens.* 40"):
        context.generate(tokens(41))
    for size, count in ((36, 4), (40, 0)):
        reply = context.generate(tokens(size), max_tokens=100, ignore_eos=True)
        assert (len(reply.tokens), reply.finish_reason) == (count, "length")
    assert len(context.generate("a", ignore_eos=True).tokens) == 39
    for empty in ("", []):
        with pytest.raises(ValueError, match="empty"):
            context.generate(empty)


@pytest.mark.parametrize("options", [{"n_batch": 1}, {"n_batch": 7}, {"n_ubatch": 5}, {"n_ctx": 101}])
def test_a_prompt_longer_than_the_batch(model, options):
    assert_close(fresh_logits(model, tokens(100), **options), fresh_logits(model, tokens(100)))


def test_seeds(context):
    def sample(seed):
        return context.generate("a", seed=seed, max_tokens=30, ignore_eos=True, cache_prompt=False).tokens

    assert sample(7) == sample(7) != sample(8)
    assert sample(0) == sample(0)
    assert sample(None) != sample(None)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 5},
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.9},
        {"typical_p": 0.2},
        {"top_n_sigma": 0.3},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
        {"dynatemp_range": 0.8},
        {"repeat_penalty": 5},
        {"frequency_penalty": 5},
        {"presence_penalty": 5},
        {"dry_multiplier": 50, "dry_allowed_length": 1},
        {"mirostat": 1},
        {"mirostat": 2},
        {"adaptive_target": 0.05},
        {"infill": True},
    ],
    ids=str,
)
def test_each_sampler_changes_the_reply(context, options):
    def sample(**options):
        options |= {
            "ignore_eos": True,
            "cache_prompt": False,
        }  # a reply left in the cache shifts the rounding
        return context.generate("a", seed=1, max_tokens=200, **options).tokens

    assert sample(**options) == sample(**options) != sample()


def test_sampling_follows_the_distribution(model):
    context, logits = model.context(), fresh_logits(model, "a")
    best = np.argsort(-logits)[:4]
    expected = np.exp(2 * logits[best]) / np.exp(2 * logits[best]).sum()
    options = {"temperature": 0.5, "top_k": 4, "top_p": 1, "min_p": 0, "max_tokens": 1}
    drawn = [context.generate("a", seed=seed, **options).tokens[0] for seed in range(1000)]
    assert set(drawn) == set(best)
    assert_close([drawn.count(token) / 1000 for token in best], expected, 0.05)


def test_penalties_see_the_prompt(context):
    favourite = context.generate([9, 5], max_tokens=1, **GREEDY).tokens[0]
    prompt = [favourite, *[9, 5] * 20]
    options = {"max_tokens": 1, "logit_bias": {favourite: 10}, **GREEDY}
    assert context.generate(prompt, **options).tokens == [favourite]
    assert context.generate(prompt, presence_penalty=100, **options).tokens != [favourite]
    assert context.generate(prompt, presence_penalty=100, repeat_last_n=10, **options).tokens == [favourite]


def test_logit_bias_and_ignore_eos(reciting):
    context = reciting(b"x")
    assert context.generate("a").text == "x"
    assert context.generate("a", logit_bias={3 + ord("q"): 1000}, max_tokens=3).text == "qqq"
    assert context.generate("a", logit_bias={3 + ord("x"): -math.inf}, max_tokens=1, seed=1).text != "x"
    assert len(context.generate("a", ignore_eos=True, max_tokens=9).tokens) == 9


@pytest.mark.parametrize("n_biased", [1, 30, 200, 262])
def test_top_k_ranks_biased_tokens_with_the_rest(model, context, n_biased):
    logits, random = fresh_logits(model, "a").copy(), np.random.default_rng(n_biased)
    biased = np.argsort(-logits)[:n_biased]
    biases = random.normal(0, 3 * logits.std(), n_biased)
    biases[0] = -math.inf
    logits[biased] += biases
    options = {"temperature": 1000, "top_k": 4, "top_p": 1, "min_p": 0, "max_tokens": 1}
    options["logit_bias"] = dict(zip(biased.tolist(), biases.tolist(), strict=True))
    drawn = {context.generate("a", seed=seed, **options).tokens[0] for seed in range(60)}
    assert drawn == set(np.argsort(-logits)[:4])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"repeat_penalty": 0},
        {"top_p": 1.5},
        {"max_tokens": -1},
        {"seed": 2**64},
        {"stop": ""},
        {"stop": ["x"] * 257},
        {"logit_bias": {5: math.nan}},
        {"logit_bias": dict.fromkeys(range(262), -math.inf)},
        {"mirostat": 1, "adaptive_target": 0.5},
        {"dry_sequence_breakers": [""]},
        {"tool_choice": "required"},
        {"template_vars": {"x": 1}},
    ],
    ids=lambda options: str(options)[:40],
)
def test_bad_options_leave_the_context_usable(context, options):
    with pytest.raises(ValueError, match=r"\w"):
        context.generate("a", **options)
    assert context.generate("a", max_tokens=1, **GREEDY).tokens


def test_nan_logits_are_an_error(tiny_file):
    context = llamapy.Model(tiny_file(poisoned=True)).context()
    for use in (
        lambda: context.generate("a"),
        lambda: context.generate("a", **GREEDY),
        lambda: context.score("ab"),
    ):
        with pytest.raises(llamapy.Error, match="not numbers"):
            use()


def test_logprobs_are_those_of_the_raw_logits(model, context):
    reply = context.generate(tokens(5), max_tokens=6, logprobs=3, seed=1, repeat_penalty=2, ignore_eos=True)
    assert [entry.token for entry in reply.logprobs] == reply.tokens
    for index, entry in enumerate(reply.logprobs):
        logits = fresh_logits(model, tokens(5) + reply.tokens[:index]).astype(np.float64)
        expected = logits - np.log(np.exp(logits).sum())
        assert list(entry.top) == np.argsort(-expected)[:3].tolist()
        assert_close([entry.logprob, *entry.top.values()], expected[[entry.token, *entry.top]], 0.01)
    assert context.generate("a", max_tokens=1).logprobs is None
    assert len(context.generate("a", max_tokens=1, logprobs=10**6, **GREEDY).logprobs[0].top) == 262


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mamba", "lfm2"])
def test_score_agrees_with_generation(tiny_file, architecture):
    context = llamapy.Model(tiny_file(architecture)).context()
    reply = context.generate([5], max_tokens=200, logprobs=0, seed=1, ignore_eos=True)
    assert_close(
        context.score([5, *reply.tokens]).logprobs, [entry.logprob for entry in reply.logprobs], 0.05
    )
    with pytest.raises(ValueError, match="at least 2"):
        context.score([5])
    with pytest.raises(llamapy.ContextFullError):
        context.score(tokens(513))


def test_score_holds_few_rows_of_logits_at_once(model):
    meter = Meter()
    model.context(hooks=meter.hooks).score(tokens(500))
    assert (sum(meter.batches), max(meter.batches)) == (499, 64)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mamba", "lfm2"])
def test_prefix_reuse_equals_a_fresh_context(tiny_file, architecture):
    model, meter, base = llamapy.Model(tiny_file(architecture)), Meter(), tokens(60)
    context = model.context(hooks=meter.hooks)
    options = {"max_tokens": 1, "logprobs": 262, **GREEDY}
    cached = []
    for prompt in (base, [*base, 7, 8], base, [*base[:30], 9, 9], base[:10]):
        reply, fresh = context.generate(prompt, **options), model.context().generate(prompt, **options)
        assert_close(sorted(reply.logprobs[0].top.items()), sorted(fresh.logprobs[0].top.items()))
        assert meter.take() == len(prompt) - reply.usage.cached_tokens
        cached.append(reply.usage.cached_tokens)
    # Recurrent state has a checkpoint shortly before the end of the first prompt.
    assert cached == ([0, 60, 28, 28, 0] if architecture in ("mamba", "lfm2") else [0, 60, 59, 30, 9])


def test_a_window_that_has_moved_on_is_recomputed(tiny_file):
    model = llamapy.Model(tiny_file("gemma2"))
    context, base = model.context(n_ctx=256, n_ubatch=16), tokens(100)
    for seed in range(1, 6):  # others' tokens take the cells that have left the window
        context.generate(base, max_tokens=1)
        context.generate(tokens(150, seed), max_tokens=1)
        assert_close(
            context.sequence().feed(base[: 15 * seed]).logits, fresh_logits(model, base[: 15 * seed])
        )


def test_cache_prompt_off(context):
    def cached(**options):
        return context.generate(tokens(20), max_tokens=1, **options).usage.cached_tokens

    assert [cached(cache_prompt=False), cached(), cached(cache_prompt=False), cached()] == [0, 0, 0, 19]


def test_signatures_spell_out_the_options():
    assert inspect.signature(llamapy.Context.generate).parameters["temperature"].default == 0.8
    assert inspect.signature(llamapy.Model).parameters["n_gpu_layers"].default == "auto"


def test_minus_one_is_random_and_a_64_bit_seed_repeats(context):
    def reply(seed):
        options = {"max_tokens": 20, "temperature": 5, "ignore_eos": True, "cache_prompt": False}
        return tuple(context.generate("a", seed=seed, **options).tokens)

    seeds = [0, 2**32 - 1, 2**40, 2**41, 2**64 - 1, -2]
    assert list(map(reply, seeds)) == list(map(reply, seeds))
    assert len(set(map(reply, [*seeds, -1, -1]))) == len(seeds) + 2


def test_help_explains_each_option():
    for function, option in [
        (llamapy.Context.generate, "temperature=0.8: Randomness"),
        (llamapy.Model.context, "n_batch=2048: The most"),
    ]:
        assert option in pydoc.render_doc(function)


def test_a_full_queue_is_not_a_full_context():
    assert not issubclass(llamapy.QueueFullError, llamapy.ContextFullError)
    assert llamapy.QueueFullError.__module__ == "llamapy"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_streams_that_wait_for_their_readers_hold_nothing_up(tiny_file, architecture):
    context = llamapy.Model(tiny_file(architecture)).context(n_seq_max=2, **EXACT)
    options = {"max_tokens": 6, **GREEDY}
    expected = [context.generate(tokens(9, seed), **options).tokens for seed in range(3)]
    streams = [context.stream(tokens(9, seed), run_ahead=False, **options) for seed in range(3)]
    for count in range(1, 7):
        assert [next(each).tokens for each in streams] == [[reply[count - 1]] for reply in expected]
        context.sleep()
        assert [each.usage.completion_tokens for each in streams] == [count] * 3
    with pytest.raises(ValueError, match="needs cache_prompt"):
        context.stream("a", run_ahead=False, cache_prompt=False)


def test_max_length_counts_the_prompt_too(context):
    assert len(context.generate(tokens(9), max_length=12, **GREEDY).tokens) == 3
    with pytest.raises(llamapy.ContextFullError, match="holds 8"):
        context.generate(tokens(9), max_length=8)
