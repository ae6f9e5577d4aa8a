"""Spans in the loop, on tiny models of each kind: tiled, non-causal, M-RoPE, hybrid and audio."""

import asyncio
import gc
import struct
import threading
import weakref

import numpy as np
import pytest
from benchmark.bare_media import BareMedia
from generated import tiny_projectors
from helpers import (
    EXACT,
    GREEDY,
    Steps,
    assert_close,
    finish,
    fresh_logits,
    gpus,
    noise,
    parts,
    script,
    shown,
    sound,
    tokens,
    user,
    wait_until,
)

import llamapy
from llamapy._prompt.media import sounds
from llamapy._safe.handle import live_allocations

pytestmark = pytest.mark.on_gpus

KINDS = [("idefics3", None), ("gemma3", None), ("qwen2vl_merger", None), ("idefics3", "lfm2")]
BARE_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(params=KINDS, ids=lambda kind: kind[1] or kind[0])
def model(request, seeing):
    with seeing(*request.param) as model:
        yield model


class Encodes:
    """Counts the projector's work, and can hold it up."""

    def __init__(self, model):
        self.count, self.entered, self.released = 0, threading.Event(), threading.Event()
        self.released.set()
        projector = model._encoder.projection.projector
        encode = weakref.WeakMethod(projector.encode)

        def counted(chunks, index, cancel):
            self.count += 1
            self.entered.set()
            wait_until(lambda: self.released.is_set() or cancel.is_set())
            return encode()(chunks, index, cancel)

        projector.encode = counted


@pytest.mark.parametrize(("kind", "architecture"), [*KINDS, ("qwen2a", None)])
def test_logits_are_those_of_the_engines_own_helper(seeing, seeing_files, kind, architecture):
    if kind == "qwen2a":
        files = [sound(), sound(2, 900)]
        media = [sounds.samples(file, 16000, "") for file in files]
        given = [{"type": "audio", "audio": file} for file in files]
    else:
        media = given = [noise(1), noise(2, 120, 70)]
    prompt = "<|im_start|>user\na\n<__media__>\nb\n<__media__>\nc<|im_end|>\n<|im_start|>assistant\n"
    # On the CPU, the older engine's flash attention rounds so coarsely that it could not judge ours.
    judge = BareMedia(*seeing_files(kind, architecture), 4096, 1, bool(gpus()), flash_attn=bool(gpus()))
    expected = judge.logits(prompt, *media)
    model = seeing(kind, architecture)
    # In small batches, a GPU's rounding adds up over audio's 1,500 tokens, by more than a swap of two sounds.
    is_comparable = kind != "qwen2a" or not gpus()
    for options in [{"n_ctx": 4096}, *[{"n_ctx": 4096, "n_batch": 32}] * is_comparable]:
        assert_close(fresh_logits(model, shown("a", given[0], "b", given[1], "c"), **options), expected, 0.01)
    swapped = fresh_logits(model, shown("a", given[1], "b", given[0], "c"), n_ctx=4096)
    assert np.abs(swapped - expected).max() > 0.015


def test_a_second_question_evaluates_only_the_new_text(model):
    context, encodes = model.context(**EXACT), Encodes(model)
    steps, first = Steps(context), shown(noise(), "What is it?")
    reply = context.generate(first, max_tokens=6, **GREEDY)
    n_encoded, n_first = encodes.count, steps.take()
    assert reply.usage.prompt_tokens == len(model.chat_tokens(first)) == n_first - 5
    second = [*first, {"role": "assistant", "content": "A cat."}, *user("And?")]
    again = context.generate(second, max_tokens=6, **GREEDY)
    last_cell = max(index for index, token in enumerate(model.chat_tokens(second)) if token == -1)
    assert again.usage.cached_tokens > last_cell
    assert encodes.count == n_encoded
    assert again.tokens == model.context(**EXACT).generate(second, max_tokens=6, **GREEDY).tokens


def test_an_image_is_encoded_once_for_all_users_and_no_other_hits(model):
    encodes = Encodes(model)
    model.context().generate(shown(noise(), "a"), max_tokens=1)
    n_encoded, context = encodes.count, model.context()
    context.generate(shown("Another user, with other words first.", noise()), max_tokens=1)
    assert encodes.count == n_encoded > 0
    other = noise()
    other[0, 0, 0] ^= 1
    prompt = shown("Another user, with other words first.", other)
    assert context.generate(prompt, max_tokens=1).usage.cached_tokens <= model.chat_tokens(prompt).index(-1)
    assert encodes.count == 2 * n_encoded


@pytest.mark.parametrize(
    "options", [{}, {"n_ctx": 160, "n_ubatch": 16}, {"kv_unified": False, "n_seq_max": 4}]
)
def test_requests_at_once_give_what_each_gives_alone(model, options):
    prompts = [shown(noise(seed), "Which?") for seed in (0, 1, 2, 3, 0)] + [user("No image.")]
    asked = {"max_tokens": 20, "logprobs": 1, "repeat_penalty": 9, **GREEDY}
    alone = [model.context(**EXACT).generate(prompt, **asked) for prompt in prompts]
    together = list(model.context(**EXACT, **options).generate_many(prompts * 2, **asked))
    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone] * 2
    scores = np.array([[each.logprob for each in reply.logprobs] for reply in alone + together])
    assert_close(scores[6:], np.tile(scores[:6], (2, 1)), 0.002)
    assert np.abs(scores[1:4] - scores[0]).max(axis=1).min() > 0.004  # another image would show


def test_other_streams_go_on_during_an_encode(seeing):
    model = seeing()
    context, encodes = model.context(), Encodes(model)
    encodes.released.clear()
    waiting = context.stream(shown(noise()), max_tokens=2, **GREEDY)
    encodes.entered.wait()
    assert len(context.generate("a", max_tokens=100, **GREEDY).tokens) == 100
    assert not waiting.usage.completion_tokens
    encodes.released.set()
    assert len(finish(waiting).tokens) == 2


@pytest.mark.parametrize("what", ["stream", "context"])
def test_closing_during_an_encode(seeing, what):
    gc.collect()
    before, model = live_allocations(), seeing()
    context, encodes = model.context(), Encodes(model)
    encodes.released.clear()
    stream = context.stream(shown(noise()), max_tokens=2)
    encodes.entered.wait()
    model.close()
    (stream if what == "stream" else context).close()
    context._loop.join()
    if what == "stream":
        encodes.released.set()
        logits = context.sequence().feed(shown(noise())).logits  # nothing half-made was cached
        assert_close(logits, fresh_logits(seeing(), shown(noise())))
    context.close()
    assert encodes.count == 1 or what == "stream"
    wait_until(lambda: live_allocations() <= before)


def test_exit_during_an_encode(seeing_files):
    source = """
        import numpy
        context = llamapy.Model(path, mmproj=sys.argv[2]).context(n_ctx=8192, rope_freq_scale=0.0625)
        image = {"type": "image", "image": numpy.zeros((1400, 1400))}
        stream = context.stream([{"role": "user", "content": [image]}])
        context.generate("a", max_tokens=20)
    """
    script(source, *seeing_files("qwen2vl_merger"))


def test_an_evicted_conversation_comes_back(model):
    context = model.context(n_ctx=256, n_seq_max=1, **EXACT)
    first = shown(noise(), "x" * 90)
    context.generate(first, max_tokens=1)
    context.generate(tokens(200), max_tokens=1)
    second = [*first, {"role": "assistant", "content": "A cat."}, *user("And?")]
    reply = context.generate(second, max_tokens=8, **GREEDY)
    assert reply.usage.cached_tokens > 90
    assert reply.tokens == model.context(**EXACT).generate(second, max_tokens=8, **GREEDY).tokens


def test_eviction_cuts_no_span(model):
    prompt = shown(noise(), "a")
    expected, length = fresh_logits(model, prompt), len(model.chat_tokens(prompt))
    context = model.context(n_ctx=128, cache_ram=0)
    for n_left in range(4, length, 3):
        context.generate(prompt, max_tokens=1)
        context.generate(tokens(127 - n_left, n_left), max_tokens=1, cache_prompt=False)
        assert_close(context.sequence().feed(prompt).logits, expected)


def test_context_shift_drops_whole_spans(model):
    context, chat = model.context(n_ctx=128, context_shift=True, **EXACT), []
    for seed in range(5):
        chat += shown(noise(seed), "?")
        reply = context.generate(chat, max_tokens=150 + 3 * seed, **GREEDY)
        assert len(reply.tokens) == 150 + 3 * seed
        chat.append({"role": "assistant", "content": "ok"})


def test_sequences_fork_rewind_and_save(model, tmp_path):
    context, prompt = model.context(**EXACT), shown("a", noise(), "b")
    sequence = context.sequence().feed(prompt)
    assert sequence.tokens == model.chat_tokens(prompt)
    fork, reply = sequence.fork(), sequence.generate(max_tokens=5, **GREEDY)
    assert reply.tokens == context.generate(prompt, max_tokens=5, **GREEDY).tokens
    assert_close(sequence.rewind(5).logits, fork.logits)
    with pytest.raises(ValueError, match="would cut the image in message 0"):
        sequence.rewind(len(sequence) - sequence.tokens.index(-1) - 1)

    fork.feed(shown(noise(1))).save(tmp_path / "saved")
    expected = fork.fork().feed("more").logits
    for options, n_evaluated in ((EXACT, 4), ({}, len(fork) + 4)):  # with its state, and from its media
        other = model.context(**options)
        steps, loaded = Steps(other), other.load(tmp_path / "saved")
        assert loaded.tokens == fork.tokens
        assert_close(loaded.feed("more").logits, expected)
        assert steps.take() == n_evaluated


def test_saved_media_and_other_projectors(seeing, seeing_files, tmp_path):
    model, saved = seeing(), tmp_path / "saved"
    for prompt, version in ((user("a"), 1), (shown(noise()), 2)):
        model.context().sequence().feed(prompt).save(saved)
        assert struct.unpack_from("<I", saved.read_bytes(), 8) == (version,)
    with pytest.raises(llamapy.StateError, match="its image cannot be used: this model has no projector"):
        llamapy.Model(model.path).context().load(saved)
    other = llamapy.Model(
        model.path, mmproj=tiny_projectors.write(tmp_path / "other.gguf", "idefics3", seed=1)
    )
    assert_close(other.context().load(saved).logits, fresh_logits(other, shown(noise())))


def test_every_way_to_ask(seeing):
    model = seeing("qwen2vl_merger")
    context, prompt, seen = model.context(**EXACT), shown(noise(), "abc abc abc"), []
    options = {"max_tokens": 30, "repeat_penalty": 1.2, **GREEDY}
    expected = context.generate(prompt, **options).tokens
    assert asyncio.run(context.agenerate(prompt, **options)).tokens == expected
    assert model.context(draft="lookup", **EXACT).generate(prompt, **options).tokens == expected
    watched = context.generate(
        prompt, logits_processor=lambda ids, row: seen.append(ids.min()) or row, **options
    )
    assert (watched.tokens, min(seen) >= 0) == (expected, True)
    assert context.generate(prompt, schema={"enum": ["cat", "dog"]}).parsed in ("cat", "dog")
    logits = fresh_logits(model, prompt)
    (score,) = context.score_choices(prompt, [[7, 8]])
    assert_close(score.logprobs[0], logits[7] - np.log(np.exp(logits).sum()))
    with pytest.raises(ValueError, match="score_choices"):
        context.score(prompt)


def test_a_tools_result_can_be_an_image(seeing):
    model = seeing(n_ctx=2048)
    call = {"id": "1", "function": {"name": "look", "arguments": {}}}
    history = [*user("Look."), {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "1", "content": parts("Here:", noise())})
    tools = [
        {"name": "look", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
    ]
    assert model.chat_tokens(history, tools).count(-1) == model.chat_tokens(shown(noise())).count(-1) > 0
    reply = model.context().generate(history, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert [each.name for each in reply.tool_calls] == ["look"]


def test_a_prompt_that_is_nothing_but_a_span(seeing, monkeypatch):
    """Some projectors put no token around a medium."""
    model = seeing("gemma3", template=BARE_TEMPLATE)
    whole = model._encoder.medium
    monkeypatch.setattr(model._encoder, "medium", lambda medium: whole(medium)[1:-1])
    context = model.context(**EXACT)
    first, second = (context.generate(shown(noise()), max_tokens=4, **GREEDY) for _ in range(2))
    assert first.tokens == second.tokens
    assert first.tokens[0] == fresh_logits(model, shown(noise()))[3:].argmax() + 3
    assert (first.usage.prompt_tokens, second.usage.cached_tokens) == (16, 0)


def test_limits_are_errors_and_the_context_goes_on(seeing):
    context = seeing("gemma3").context(n_ubatch=8, n_ctx=64)
    with pytest.raises(ValueError, match="16 tokens that this model must see at once, but n_ubatch is 8"):
        context.generate(shown(noise()))
    with pytest.raises(llamapy.ContextFullError):
        context.generate(shown(*[noise()] * 4))
    assert context.generate("a", max_tokens=1, **GREEDY).tokens


def test_a_failed_encode_fails_only_its_request(seeing, monkeypatch):
    model = seeing()
    context = model.context()

    def fail(*_):
        raise llamapy.DeviceError("out of memory")

    monkeypatch.setattr(model._encoder.projection.projector, "encode", fail)
    failed, done = context.generate_many(
        [shown(noise()), "a"], max_tokens=9, return_exceptions=True, **GREEDY
    )
    assert (type(failed), len(done.tokens)) == (llamapy.DeviceError, 9)
