import copy
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from generated import tiny_models
from helpers import assert_close, fresh_logits, script, tokens, windows_lacks
from hypothesis import given
from hypothesis import strategies as st

import llamapy
from llamapy._safe.handle import live_allocations
from llamapy._safe.threads.background import Task
from llamapy._safe.tokenizer.vocab import MAX_RUN, MAX_TEXT


def test_facts(smol):
    assert (smol.n_layer, smol.n_embd, smol.n_head, smol.n_head_kv) == (30, 576, 9, 3)
    assert (smol.n_params, smol.n_ctx_train, smol.n_vocab) == (134_515_008, 8192, 49152)
    assert smol.metadata["general.architecture"] == smol.architecture == "llama"
    assert smol.metadata["tokenizer.chat_template"] == smol.chat_template
    assert smol.placement.layers == ("CPU",) * 31
    assert smol.placement.bytes["CPU"] == pytest.approx(smol.size, rel=0.01)
    vocab = smol.vocab
    assert (vocab.type, vocab.bos, vocab.eos, vocab.fim_pre, vocab.add_bos) == ("bpe", 1, 2, None, False)
    assert (vocab.text(905), vocab.piece(905), vocab.attributes(905)) == ("Ġworld", b" world", {"normal"})
    assert [vocab.is_control(2), vocab.is_eog(2), vocab.is_eog(905)] == [True, True, False]


def damaged_files(good):
    data = good.read_bytes()
    return {
        "it is empty": b"",
        "it is truncated, at": data[:-5000],
        "header is truncated or damaged": data[:200],
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
        "HTML page": b"<!DOCTYPE html><html>Sign in</html>",
        "old GGML format": b"tjgg\x03\0\0\0" + bytes(100),
        "not a GGUF file": b"hello",
        "unknown model architecture: 'lxama'": data.replace(b"llama", b"lxama"),
        "blk.1.attn_q.weight": data.replace(b"blk.1.attn_q", b"blk.1.attn_z"),
    }


def test_a_failed_load_gives_that_files_own_cause(path, tmp_path):
    before = live_allocations()
    for cause, data in damaged_files(path).items():
        (tmp_path / "bad.gguf").write_bytes(data)
        with pytest.raises(llamapy.LoadError, match=cause):
            llamapy.Model(tmp_path / "bad.gguf")
    with pytest.raises(llamapy.LoadError, match="a folder"):
        llamapy.Model(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        llamapy.Model(tmp_path / "absent.gguf")
    assert live_allocations() <= before


def test_paths(path, tmp_path, monkeypatch):
    odd = tmp_path / "模型 é" / "m.gguf"
    odd.parent.mkdir()
    shutil.copy(path, odd)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(odd.parent))
    assert {llamapy.Model(name).path for name in (odd, str(odd), "~/m.gguf", Path("~/m.gguf"))} == {odd}


def test_shards(model, tmp_path):
    tiny_models.write(tmp_path / "m.gguf", shard_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    with llamapy.Model(second) as sharded:
        assert sharded.path == first
        assert_close(fresh_logits(sharded, "the"), fresh_logits(model, "the"), 0)
    third.unlink()
    with pytest.raises(FileNotFoundError, match=third.name):
        llamapy.Model(first)


@pytest.mark.parametrize("mmap", [True, False])
def test_mmap(path, tmp_path, mmap):
    def is_mapped():
        return any(each.path.endswith("own.gguf") for each in psutil.Process().memory_maps())

    with llamapy.Model(shutil.copy(path, tmp_path / "own.gguf"), mmap=mmap):
        assert is_mapped() == mmap
    assert not is_mapped()


def test_vocab_only(path, model, adapter_paths):
    with llamapy.Model(path, vocab_only=True) as bare:
        assert bare.tokenize("the cat") == model.tokenize("the cat")
        assert (bare.n_layer, bare.placement.layers) == (2, ())
        for use in (bare.context, bare.embedder, lambda: bare.adapter(adapter_paths[0])):
            with pytest.raises(llamapy.Error, match="vocab_only"):
                use()


def test_progress_reports_and_cancels(path):
    seen, before = [], live_allocations()
    llamapy.Model(path, progress=seen.append).close()
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (0, 1)
    with pytest.raises(llamapy.LoadError, match="cancelled"):
        llamapy.Model(path, progress=lambda fraction: fraction < 0.5)
    with pytest.raises(ZeroDivisionError):
        llamapy.Model(path, progress=lambda fraction: 1 / 0)
    assert live_allocations() <= before


def test_kv_overrides(path):
    model = llamapy.Model(
        path, kv_overrides={"llama.context_length": 99, "tokenizer.ggml.add_bos_token": True}
    )
    assert (model.n_ctx_train, model.context().n_ctx, model.tokenize("")) == (99, 99, [1])
    for wrong in ({"llama.context_lenght": 99}, {"llama.context_length": "99"}):
        with pytest.raises(llamapy.LoadError, match=r"llama\.context_len"):
            llamapy.Model(path, kv_overrides=wrong)
    with pytest.raises(ValueError, match="127 bytes"):
        llamapy.Model(path, kv_overrides={"general.name": "x" * 128})


def test_check_tensors(tiny_file):
    with pytest.raises(llamapy.LoadError, match="invalid data"):
        llamapy.Model(tiny_file(poisoned=True), check_tensors=True)


def test_unknown_and_positional_options(path, model, context):
    with pytest.raises(TypeError, match="did you mean 'n_gpu_layers'"):
        llamapy.Model(path, n_gpu_layer=1)
    for call in (
        lambda: model.context(nctx=1),
        lambda: model.context(512),
        lambda: context.generate("a", temp=1),
    ):
        with pytest.raises(TypeError):
            call()


@pytest.mark.parametrize("token", [-1, 262, 2**32 + 5, -(2**63)])
def test_token_ids_out_of_range(model, context, token):
    vocab = model.vocab
    uses = [vocab.text, vocab.piece, vocab.score, vocab.attributes, vocab.is_eog, vocab.is_control]
    uses += [lambda t, f=f: f([t]) for f in (model.detokenize, context.generate, context.sequence().feed)]
    uses += [lambda t: context.generate("a", logit_bias={t: 1}), lambda t: context.score([5, t])]
    for use in uses:
        with pytest.raises(ValueError, match="token id must be from 0 to 261"):
            use(token)


@pytest.mark.parametrize("tokenizer", ["gpt-2", "spm"])
def test_any_text_round_trips(tiny_file, tokenizer):
    model = llamapy.Model(tiny_file(tokenizer=tokenizer, add_bos=True), vocab_only=True)

    @given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
    def check(text):
        assert model.detokenize(model.tokenize(text, parse_special=False)) == text

    check()


def test_markers_in_raw_text(model):
    assert model.tokenize("a<|im_end|>")[-1] == 2
    assert 2 not in model.tokenize("a<|im_end|>", parse_special=False)
    assert model.detokenize(np.array([100, 2])) == "a"
    assert model.detokenize([100, 2], special=True) == "a<|im_end|>"
    with pytest.raises(ValueError, match="lone surrogate"):
        model.tokenize("a\ud800")
    with pytest.raises(TypeError):
        model.tokenize(b"a")


@pytest.mark.parametrize("pre", ["gpt-4o", "deepseek-v3", "tekken"])
def test_long_runs_do_not_overflow_the_stack(tiny_file, pre):
    source = f"""
        import threading
        model = llamapy.Model(path, vocab_only=True)
        def check():
            for count in (128, 8000, 32_000, {MAX_RUN}):
                for text in (" " * count, "a" * count, "é" * count, "!" * count + "\\n" * count):
                    assert model.detokenize(model.tokenize(text)) == text
            print("done")
        threading.stack_size(512 * 1024)
        threading.Thread(target=check).start()
    """
    assert script(source, tiny_file(tokenizer=pre)).stdout == "done\n"


def test_text_past_the_limits_is_refused(model):
    with pytest.raises(ValueError, match="in a row"):
        model.tokenize(" " * (MAX_RUN + 1))
    with pytest.raises(ValueError, match=f"the limit is {MAX_TEXT:,}"):
        model.tokenize("a " * (MAX_TEXT // 2) + "a")


def test_nothing_can_be_copied_or_pickled(model, context, adapter_paths):
    owners = [
        model,
        model.vocab,
        context,
        context.sequence(),
        model.embedder(),
        model.adapter(adapter_paths[0]),
    ]
    for owner in [*owners, context.stream("a", max_tokens=1), context.astream("a")]:
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError, match="cannot be copied or pickled"):
                duplicate(owner)


def test_a_128k_model_opens_with_a_modest_context(tiny_file):
    model = llamapy.Model(tiny_file(n_ctx=131_072))
    context = model.context()
    assert (model.n_ctx_train, context.n_ctx) == (131_072, 131_072)
    assert context.memory["CPU"].cache <= model.context(n_ctx=4096).memory["CPU"].cache


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_batch": 0}, ValueError, "n_batch must be from 1"),
        ({"n_ctx": 4, "n_seq_max": 8}, ValueError, "n_seq_max=8"),
        ({"n_ctx": 2**32 + 64}, ValueError, "n_ctx must be from"),
        ({"n_ctx": 1.5}, TypeError, "n_ctx must be an integer"),
        ({"n_threads": True}, TypeError, "n_threads"),
        ({"type_k": "q4_k"}, ValueError, "'q4_0'"),
        ({"type_v": 99}, TypeError, "type_v"),
        ({"flash_attn": "maybe"}, ValueError, "'auto'"),
        ({"rope_freq_base": -1}, ValueError, "rope_freq_base"),
        ({"rope_freq_base": float("nan")}, ValueError, "rope_freq_base"),
        ({"type_v": "q8_0", "flash_attn": False}, llamapy.Error, "flash.attn"),
    ],
)
def test_context_options_that_the_engine_would_die_of(model, options, error, message):
    with pytest.raises(error, match=message):
        model.context(**options)


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"])
def test_every_cache_type_works(model, kind):
    logits = fresh_logits(model, tokens(20), type_k=kind, type_v=kind)
    assert np.corrcoef(logits, fresh_logits(model, tokens(20)))[0, 1] > 0.95


def test_flash_attention_is_reported(model):
    for asked, expected in {True: True, "on": True, "auto": True, False: False, "off": False}.items():
        seen = set()
        context = model.context(flash_attn=asked, hooks={"*": lambda name, _, seen=seen: seen.add(name)})
        context.generate("a", max_tokens=1)
        assert context.flash_attn == expected == ("kq_soft_max-0" not in seen)


def test_rope_options_take_effect(model, tiny_file):
    plain = fresh_logits(model, tokens(40))
    for options in ({"rope_freq_base": 100}, {"rope_freq_scale": 0.25}):
        assert np.abs(fresh_logits(model, tokens(40), **options) - plain).max() > 0.05
    yarn = {"rope_scaling_type": "yarn", "rope_freq_scale": 0.25}
    stretched = fresh_logits(model, tokens(200), **yarn)
    for name, value in {"ext_factor": 0.5, "beta_fast": 4, "beta_slow": 4, "orig_ctx": 64}.items():
        option = {f"yarn_{name}": value}
        assert np.abs(fresh_logits(model, tokens(200), **yarn, **option) - stretched).max() > 0.05
        with pytest.raises(ValueError, match="cannot be honoured without"):
            model.context(**option)
    with pytest.raises(ValueError, match="does not use RoPE"):
        llamapy.Model(tiny_file("mamba")).context(rope_freq_base=100)


def test_a_context_that_cannot_fit_in_memory_is_an_error(smol):
    with pytest.raises(llamapy.DeviceError, match="MiB of main memory"):
        smol.context(n_ctx=2**24, type_k="f32", type_v="f32")
    assert smol.context(n_ctx=64).generate("Hi", max_tokens=1, ignore_eos=True).tokens


@pytest.mark.each_engine
@windows_lacks("RLIMIT_AS")
def test_failed_allocations_are_errors(smol):
    source = """
        import psutil, pytest, resource
        model = llamapy.Model(path)
        model.context(n_ctx=64).generate("Hi", max_tokens=1)
        limit = psutil.Process().memory_info().vms + 150 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(llamapy.DeviceError, match="needs [0-9,]+ MiB of main memory"):
            model.context(n_ctx=65536)
        llamapy._util.host.available_memory = lambda: 2**40  # as where the system promises too much
        with pytest.raises(llamapy.DeviceError, match="allocate"):
            model.context(n_ctx=65536)
        with pytest.raises(llamapy.DeviceError, match="(?i)allocate"):
            llamapy.Model(path, mmap=False)
    """
    script(source, smol.path)


def test_an_encoder_cannot_generate(tiny_file):
    with pytest.raises(llamapy.Error, match="try embedder"):
        llamapy.Model(tiny_file("bert")).context()


def test_weights_are_not_copied_for_further_contexts(smol, tmp_path):
    source = """
        import psutil
        model, contexts, sizes = llamapy.Model(path), [], []
        for _ in range(5):
            contexts.append(model.context(n_ctx=512))
            contexts[-1].generate("Hello there", max_tokens=4)
            sizes.append(psutil.Process().memory_info().rss / 2**20)
        print((sizes[-1] - sizes[0]) / 4)
    """
    small = llamapy.quantize(smol.path, tmp_path / "q4.gguf", "q4_0")
    assert gguf.GGUFReader(small).get_field("general.file_type").contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    assert float(script(source, small).stdout) < 20


def test_contexts_do_not_wait_for_another_models_load(model, path, monkeypatch):
    loading, released = threading.Event(), threading.Event()

    def report(task, _fraction, _user_data=None):
        if threading.current_thread().name == "llamapy-task" and not loading.is_set():
            loading.set()
            released.wait()
        return True

    monkeypatch.setattr(Task, "report", report)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(llamapy.Model, path)
        try:
            assert loading.wait(30)
            assert pool.submit(model.context).result(30).generate("a", max_tokens=1)
            assert pool.submit(llamapy.estimate, path).result(30)
        finally:
            released.set()
    assert slow.result().n_layer == 2


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda m: llamapy.Model(m.path, n_ctx=512), "n_ctx belongs to model.context"),
        (lambda m: m.context(temperature=1), "temperature belongs to context.generate"),
        (lambda m: m.context().generate("a", mirostat_mode=2), "did you mean 'mirostat'"),
    ],
)
def test_an_option_in_the_wrong_place_or_by_another_name(model, call, hint):
    with pytest.raises(TypeError, match=hint):
        call(model)
