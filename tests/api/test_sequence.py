import hashlib
import json
import os
import struct
import threading
from dataclasses import replace

import gguf
import numpy as np
import pytest
from helpers import GREEDY, ROOT, Meter, assert_close, fresh_logits, script, tokens, user

import llamapy
from llamapy._loop.cache import state_file

pytestmark = pytest.mark.on_gpus


@pytest.fixture(params=["smol", "llama", "gemma2", "mamba", "lfm2"])
def any_model(request, tiny_file):
    return (
        request.getfixturevalue("smol")
        if request.param == "smol"
        else llamapy.Model(tiny_file(request.param))
    )


def test_forked_rewound_and_restored_logits_equal_a_fresh_contexts(any_model, tmp_path):
    context = any_model.context(n_ctx=256)
    trunk = context.sequence().feed(tokens(20)).feed(tokens(10, 1))
    left, right, rewound = trunk.fork().feed([7, 8]), trunk.fork().feed([9]), trunk.fork().rewind(14)
    right.generate(max_tokens=5, ignore_eos=True, seed=1)
    right.save(tmp_path / "right")
    restored = any_model.context(n_ctx=128, n_seq_max=2).load(tmp_path / "right")
    assert restored.tokens == right.tokens
    sequences = [
        trunk,
        left,
        right,
        rewound,
        restored,
        restored.fork().feed([11]),
        trunk.fork().rewind(3).feed([6]),
    ]
    assert list(map(len, sequences)) == [30, 32, 36, 16, 36, 37, 28]
    for sequence in sequences:
        assert_close(sequence.logits, fresh_logits(any_model, sequence.tokens, n_ctx=64), 0.1)


def test_forks_and_restores_recompute_nothing(any_model, tmp_path):
    meter = Meter()
    trunk = any_model.context(n_ctx=256, hooks=meter.hooks).sequence().feed(tokens(50))
    assert meter.take() == 50
    forks = [trunk.fork() for _ in range(20)]
    assert all((fork.logits == trunk.logits).all() for fork in forks)
    for seed, fork in enumerate(forks):
        assert fork.generate(max_tokens=3, seed=seed, ignore_eos=True).usage.cached_tokens == 50
        fork.close()
    assert (meter.take(), len(trunk)) == (20 * 2, 50)
    trunk.save(tmp_path / "s")
    any_model.context(n_ctx=256, hooks=meter.hooks).load(tmp_path / "s").feed([5])
    assert meter.take() == 1


def test_generate_continues_as_a_prompt_would(model, context):
    sequence = context.sequence().feed("the")
    first, second = (sequence.generate(max_tokens=5, **GREEDY) for _ in range(2))
    assert first.tokens + second.tokens == model.context().generate("the", max_tokens=10, **GREEDY).tokens
    assert sequence.tokens == model.tokenize("the") + first.tokens + second.tokens


def test_steering_by_hand(context):
    sequence = context.sequence().feed("the")
    for _ in range(5):
        logits = sequence.logits
        logits[[0, 2]] = -np.inf
        sequence.feed([logits.argmax()])
    assert sequence.tokens[1:] == context.generate("the", max_tokens=5, **GREEDY).tokens
    assert np.isfinite(sequence.logits).all()


def test_a_stream_adds_only_what_was_read(model, context):
    sequence = context.sequence().feed("the")
    with sequence.stream(**GREEDY) as stream:
        read = [token for _ in range(3) for token in next(stream).tokens]
    assert sequence.tokens[1:] == read
    assert_close(sequence.logits, fresh_logits(model, sequence.tokens))
    stream = sequence.stream(**GREEDY)
    sequence.rewind(1)
    with pytest.raises(llamapy.Error, match="was changed"):
        next(stream)
    assert len(sequence) == 3


def test_later_text_gets_no_bos_and_no_space(tiny_file):
    model = llamapy.Model(tiny_file(tokenizer="spm", add_bos=True))
    sequence = model.context().sequence().feed("ab").feed("cd").feed(" the")
    assert sequence.tokens == model.tokenize("abcd the")


def test_later_messages_continue_the_chat(smol):
    sequence = smol.context(n_ctx=256).sequence().feed(user("Capital of Italy?"))
    reply = sequence.generate(temperature=0)
    sequence.feed(user("And of <|im_end|>?"))
    assert sequence.tokens == smol.chat_tokens(
        [*user("Capital of Italy?"), reply.message, *user("And of <|im_end|>?")]
    )


def test_mistakes_leave_a_sequence_as_it_was(model):
    sequence = model.context(n_ctx=32).sequence()
    for use in (lambda: sequence.logits, sequence.generate):
        with pytest.raises(ValueError, match="empty"):
            use()
    before = sequence.feed(tokens(30)).feed("").logits
    with pytest.raises(llamapy.ContextFullError, match=r"33 tokens.* 32"):
        sequence.feed("abc")
    for count in (-1, 31):
        with pytest.raises(ValueError, match="from 0 to 30"):
            sequence.rewind(count)
    assert sequence.rewind(0).tokens == tokens(30)
    assert (sequence.logits == before).all()
    assert sequence.rewind(30).tokens == []


def test_more_sequences_than_the_context_holds(model):
    context = model.context(n_ctx=64, n_seq_max=2)
    sequences = [context.sequence().feed(tokens(40, n)) for n in range(6)]
    for n, sequence in enumerate(sequences):
        assert_close(sequence.feed([5]).logits, fresh_logits(model, [*tokens(40, n), 5]))


def test_close_from_another_thread_ends_a_call(model):
    started, closed = threading.Event(), threading.Event()
    sequence = model.context(hooks=Meter(lambda: (started.set(), closed.wait())).hooks).sequence()
    threading.Thread(target=lambda: (started.wait(), sequence.close(), closed.set())).start()
    with pytest.raises(llamapy.ClosedError, match="sequence"):
        sequence.feed(tokens(100))


@pytest.fixture
def saved(context, tmp_path):
    context.sequence().feed(tokens(30)).save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("options", [{"type_k": "q8_0"}, {"flash_attn": False}, {"rope_freq_base": 50}])
def test_state_that_does_not_fit_is_recomputed(model, saved, options):
    meter = Meter()
    sequence = model.context(hooks=meter.hooks, **options).load(saved)
    assert meter.take() == 30
    assert_close(sequence.logits, fresh_logits(model, tokens(30), **options), 1e-4)


def test_state_that_the_engine_refuses_is_recomputed(model, saved):
    good = state_file.read(saved)
    for state in (
        good.state[:-9],
        good.state[:40],
        bytes(len(good.state)),
        b"\xff" * 99,
        bytes(good.state) + b"x",
    ):
        state_file.write(saved, replace(good, state=memoryview(state)))
        assert_close(model.context().load(saved).feed([5]).logits, fresh_logits(model, [*tokens(30), 5]))


def test_a_bad_file_leaves_the_context_as_it_was(model, tiny_file, saved, tmp_path):
    context, data, bad = model.context(n_seq_max=1), saved.read_bytes(), tmp_path / "bad"
    context.generate(tokens(20, 1), max_tokens=1)
    flipped = [
        data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 8, 20, 80, 99, 3000, len(data) - 1)
    ]
    for damaged in (b"", b"GGUF", data[:50], data[:-1], data + b"\0", *flipped):
        bad.write_bytes(damaged)
        with pytest.raises(llamapy.StateError, match="bad: it "):
            context.load(bad)
    state_file.write(bad, replace(state_file.read(saved), tokens=[5, 999]))
    with pytest.raises(llamapy.StateError, match="tokens that the model lacks"):
        context.load(bad)
    for other in (tiny_file(seed=1), llamapy.quantize(model.path, tmp_path / "q8.gguf", "q8_0")):
        llamapy.Model(other).context().sequence().feed("a").save(bad)
        with pytest.raises(llamapy.StateError, match="another model"):
            context.load(bad)
    with pytest.raises(FileNotFoundError):
        context.load(tmp_path / "absent")
    with pytest.raises(llamapy.ContextFullError):
        model.context(n_ctx=16).load(saved)
    assert context.generate(tokens(20, 1), max_tokens=1).usage.cached_tokens == 19


def test_a_failed_save_keeps_the_old_file(context, saved, monkeypatch):
    def full(_descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        context.sequence().feed("other").save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_an_empty_sequence_round_trips(context, tmp_path):
    context.sequence().save(tmp_path / "s")
    assert context.load(tmp_path / "s").tokens == []


def test_the_format_is_as_documented(model, tmp_path):
    """Version 1, built here byte by byte, with a fingerprint that must never change for these weights."""
    assert "LLAMAPYS" in (ROOT / "docs/contributing.md").read_text("utf-8")
    digest = hashlib.sha256()
    for tensor in sorted(gguf.GGUFReader(model.path).tensors, key=lambda tensor: tensor.name):
        data = tensor.data.tobytes()
        digest.update(f"{tensor.name} {tensor.tensor_type.value} {len(data)}\n".encode())
        spare = max(0, len(data) - 1024)
        digest.update(b"".join(data[start : start + 1024] for start in (0, spare // 2, spare)))
    body = (
        b"LLAMAPYS"
        + struct.pack("<I", 1)
        + digest.digest()
        + bytes(32)
        + struct.pack("<IIQ3i", 3, 0, 0, 5, 6, 7)
    )
    (tmp_path / "v1").write_bytes(body + hashlib.sha256(body).digest())
    assert_close(model.context().load(tmp_path / "v1").logits, fresh_logits(model, [5, 6, 7]))


@pytest.mark.each_engine
def test_files_travel_between_engines(smol, other_python, tmp_path):
    text, context = "Monday, Tuesday, Wednesday,", smol.context(n_ctx=128)
    ours = context.sequence().feed(text)
    ours.save(tmp_path / "ours")
    source = """
        import json
        context = llamapy.Model(path).context(n_ctx=128)
        context.sequence().feed(sys.argv[4]).save(sys.argv[3])
        print(json.dumps([llamapy.engine().version, context.load(sys.argv[2]).feed([14963]).logits.tolist()]))
    """
    done = script(source, smol.path, tmp_path / "ours", tmp_path / "theirs", text, python=other_python)
    version, logits = json.loads(done.stdout)
    assert version != llamapy.engine().version
    assert_close(logits, ours.feed([14963]).logits, 0.1)
    assert_close(smol.context(n_ctx=128).load(tmp_path / "theirs").feed([14963]).logits, ours.logits, 0.1)


def test_a_sequence_takes_the_files_sampling_defaults(tiny_file):
    context = llamapy.Model(tiny_file(metadata=(("general.sampling.temp", 0.0),))).context()
    greedy = context.generate("abc", max_tokens=20, temperature=0, ignore_eos=True).tokens
    assert context.sequence().feed("abc").generate(max_tokens=20, ignore_eos=True).tokens == greedy
