"""Conversion is exact or refused, and every output appears whole."""

import json
import shutil
from pathlib import Path

import checkpoints
import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from helpers import EMBEDDING_MODEL, EXACT, assert_close, cli, fresh_logits, tokens

import llamapy

LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAPY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "模型 é"


def cached(folder):
    return sorted(folder.parent.glob("cache/models/*"))


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("scaling", "shards", "tied"), [(None, 1, False), (None, 3, True), (LINEAR, 1, False), (LLAMA3, 1, False)]
)
def test_logits_equal_a_llama_in_numpy(folder, scaling, shards, tied):
    checkpoints.write(folder, shards=shards, rope_scaling=scaling, tie_word_embeddings=tied)
    model = llamapy.Model.from_pretrained(folder, "f32", progress=False)
    assert_close(
        fresh_logits(model, tokens(50), **EXACT), checkpoints.logits(tokens(50), scaling, tied), 0.002
    )


@pytest.mark.parametrize(
    ("dtype", "quant"), [(ml_dtypes.bfloat16, "bf16"), (np.float16, "f16"), (np.float32, "Q8_0")]
)
def test_other_types(folder, dtype, quant):
    checkpoints.write(folder, dtype=dtype)
    model = llamapy.Model.from_pretrained(folder, quant, progress=False)
    assert model.description.endswith(quant.upper())
    assert np.corrcoef(fresh_logits(model, tokens(9)), checkpoints.logits(tokens(9)))[0, 1] > 0.99


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "spm"])
def test_tokens_equal_the_tokenizers_librarys(folder, kind):
    reference = checkpoints.write(folder, kind)
    model = llamapy.Model.from_pretrained(folder, vocab_only=True)
    for text in [*checkpoints.CORPUS[:1], "It's  the\tcat's 1234567 Zoë 🦙\r\n\n", " the", "cat</s>the cat"]:
        assert model.tokenize(text) == reference.encode(text).ids
    assert model.chat_template == "{{ messages[0].content }}"


def test_a_conversion_is_cached_until_its_source_changes(folder):
    checkpoints.write(folder)
    first = llamapy.Model.from_pretrained(folder, progress=False).path
    stamp = first.stat().st_mtime_ns
    assert llamapy.Model.from_pretrained(str(folder), progress=False).path.stat().st_mtime_ns == stamp
    edit(folder / "config.json", lambda config: config.update(max_position_embeddings=1000))
    assert llamapy.Model.from_pretrained(folder, progress=False).n_ctx_train == 1000


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", {"architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ("config.json", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("config.json", {"hidden_act": "gelu"}, "hidden_act"),
        ("config.json", {"quantization_config": {}}, "already quantized"),
        ("config.json", {"vocab_size": 100}, "vocab_size"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "NFKC"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ("tokenizer.json", {"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ("tokenizer.json", {"model": {"type": "Unigram", "vocab": []}}, "Unigram"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(folder, file, change, named):
    checkpoints.write(folder)
    edit(folder / file, lambda content: content.update(change))
    with pytest.raises(llamapy.LoadError, match=f"{named}.*convert_hf_to_gguf.py"):
        llamapy.Model.from_pretrained(folder, progress=False)
    assert cached(folder) == []


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("model.safetensors", "version https://git-lfs", "truncated or damaged"),
        ("config.json", "{", "config.json is not valid JSON"),
        ("config.json", "[]", "malformed"),
        ("config.json", '{"architectures": ["LlamaForCausalLM"]}', "lack the field 'num_hidden_layers'"),
    ],
)
def test_damaged_checkpoints(folder, file, content, reason):
    checkpoints.write(folder)
    (folder / file).write_text(content)
    with pytest.raises(llamapy.LoadError, match=reason):
        llamapy.Model.from_pretrained(folder, progress=False)


def test_a_missing_shard_is_named(folder):
    checkpoints.write(folder, shards=3)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="model-00002-of-00003"):
        llamapy.Model.from_pretrained(folder, progress=False)


@pytest.mark.parametrize("quant", ["f16", "q8_0"])
def test_a_cancelled_conversion_leaves_the_old_output(folder, quant):
    checkpoints.write(folder)
    target = folder.parent / "out.gguf"
    target.write_text("old")
    with pytest.raises(llamapy.LoadError, match="cancelled"):
        llamapy.convert(folder, target, quant, progress=lambda fraction: fraction < 0.7)
    assert target.read_text() == "old"
    assert {*folder.parent.iterdir()} == {folder, target}
    seen = []
    assert llamapy.Model(llamapy.convert(folder, target, quant, progress=seen.append)).n_layer == 1
    assert seen == sorted(seen)
    assert seen[-1] == 1


def test_quantize(tiny_file, tmp_path):
    source, seen = tiny_file(width=256, shard_tensors=8), []
    original = llamapy.Model(source)
    model = llamapy.Model(llamapy.quantize(source, tmp_path / "q.gguf", "q4_k_m", progress=seen.append))
    assert "Q4_K" in model.description
    assert model.size < original.size / 5
    assert np.corrcoef(fresh_logits(model, tokens(9)), fresh_logits(original, tokens(9)))[0, 1] > 0.95
    assert len(seen) > 10
    assert seen[-1] == 1

    with pytest.raises(llamapy.LoadError, match="requantiz"):
        llamapy.quantize(model.path, tmp_path / "again.gguf", "q4_0")
    assert list(tmp_path.iterdir()) == [model.path]
    assert llamapy.quantize(model.path, tmp_path / "again.gguf", "q4_0", requantize=True).is_file()


@pytest.mark.parametrize("quant", llamapy._safe.quantize.FILE_TYPES)
def test_every_quant_works_or_is_refused(tiny_file, tmp_path, quant):
    try:
        target = llamapy.quantize(tiny_file(width=256, layers=1), tmp_path / "q.gguf", quant)
    except (llamapy.LoadError, ValueError):
        assert list(tmp_path.iterdir()) == []
    else:
        assert np.isfinite(fresh_logits(llamapy.Model(target), "a")).all()


def test_an_output_never_replaces_its_input(folder, path):
    checkpoints.write(folder)
    link = folder.parent / "link.gguf"
    link.symlink_to(path)
    for target in (path, link):
        with pytest.raises(ValueError, match="is the input"):
            llamapy.quantize(path, target, "q8_0")
    with pytest.raises(ValueError, match="part of the input"):
        llamapy.convert(folder, folder / "model.safetensors")
    with pytest.raises(ValueError, match="unknown quant 'q9'"):
        llamapy.quantize(path, folder / "out.gguf", "q9")
    with pytest.raises(FileNotFoundError, match="No such folder"):
        llamapy.quantize(path, folder / "absent/out.gguf", "q8_0")


def test_rows_that_are_already_interleaved_are_refused(tmp_path):
    checkpoints.write(tmp_path / "model", rope_interleaved=True)
    with pytest.raises(llamapy.LoadError, match="rope_interleaved=True"):
        llamapy.convert(tmp_path / "model", tmp_path / "model.gguf")


@pytest.fixture
def prompted(minilm, tmp_path):
    snapshot = huggingface_hub.hf_hub_download(EMBEDDING_MODEL, "config.json")
    folder = shutil.copytree(Path(snapshot).parent, tmp_path / "prompted")
    prompts = {"query": "query: ", "document": "", "passage": "passage: "}
    settings = {"prompts": prompts, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def test_prompts_are_kept_and_the_default_is_applied(minilm, prompted, tmp_path):
    from llamapy.langchain import LlamapyEmbeddings
    from llamapy.llama_index import LlamapyEmbedding

    model = llamapy.Model(llamapy.convert(prompted, tmp_path / "m.gguf", "f16"))
    embedder = model.embedder()
    query, passage, bare, own = minilm.embedder().embed(["query: cats", "passage: cats", "cats", "x cats"])
    assert query @ bare < 0.95 and embedder.prompts == {"query": "query: ", "passage": "passage: "}
    for options, expected in [
        ({}, query),
        ({"prompt_name": "passage"}, passage),
        ({"prompt_name": "document"}, bare),
        ({"prompt": ""}, bare),
        ({"prompt": "x ", "prompt_name": "passage"}, own),
    ]:
        assert embedder.embed("cats", **options) @ expected > 0.9999, options
    assert embedder.count_tokens("cats", prompt_name="passage") == [5]
    with pytest.raises(ValueError, match="prompt_name must be one of query, document, passage"):
        embedder.embed("cats", prompt_name="question")
    chain, index = LlamapyEmbeddings(model=model), LlamapyEmbedding(model=model, query_prefix="x ")
    found = [chain.embed_query("cats"), *chain.embed_documents(["cats"])]
    found += [index.get_query_embedding("cats"), index.get_text_embedding("cats")]
    assert_close(found, [query, passage, own, passage], 0.002)


def test_a_prompt_can_be_left_out_of_the_mean(minilm, prompted, tmp_path):
    edit(prompted / "1_Pooling/config.json", lambda pooling: pooling.update(include_prompt=False))
    embedder = llamapy.Model(llamapy.convert(prompted, tmp_path / "m.gguf", "f16")).embedder()
    rows = minilm.embedder(pooling="none").embed("query: cats purr", normalize=False)
    assert_close(embedder.embed(["dogs", "cats purr"], normalize=False)[1], rows[3:].mean(0), 0.002)
    assert_close(embedder.embed("query: cats purr", prompt="", normalize=False)[0], rows.mean(0), 0.002)


@pytest.mark.parametrize(
    ("config", "file", "advice"),
    [
        (
            {"architectures": ["MPNetModel"], "model_type": "mpnet"},
            "model.safetensors",
            "sentence-transformers",
        ),
        ({"model_type": "whisper", "is_encoder_decoder": True}, "model.safetensors", "whisper.cpp"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "model.safetensors", "Use transformers"),
        ({"architectures": ["BertModel"]}, "onnx/model.onnx", "that it was exported from"),
        ({"architectures": ["XLMRobertaModel"]}, "pytorch_model.bin", "save_pretrained"),
    ],
)
@pytest.mark.one_engine
def test_a_repository_that_cannot_be_converted_gets_advice_that_can_work(hub, config, file, advice):
    hub.files = {"config.json": json.dumps(config).encode(), file: b"weights"}
    said = cli("pull", "us/model", env=hub.env, status=1).stderr
    assert said.startswith("llamapy: cannot convert us/model exactly") and advice in said
    assert "convert_hf_to_gguf" not in said and hub.downloads == ["config.json"]
