"""PEFT adapters, against the same weights merged in numpy. scripts/compare has the peft package itself."""

import json

import checkpoints
import gguf
import numpy as np
import pytest
from checkpoints import VOCAB, WIDTH, write_peft
from generated import tiny_models
from helpers import EXACT, assert_close, cli, fresh_logits
from safetensors.numpy import load_file

import llamapy

pytestmark = pytest.mark.one_engine

TOKENS = [5, 60, 200, 7, 31, 90]
ROLES = ("attn_q", "attn_k", "attn_v", "ffn_down")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAPY_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    checkpoints.write(folder / "model")
    return llamapy.Model(llamapy.convert(folder / "model", folder / "base.gguf", "f32"))


def changes(folder, scale, **scales):
    found, tensors = {}, load_file(folder / "adapter_model.safetensors")
    for key, down in tensors.items():
        if "_A" in key:
            module, change = (
                key.partition(".lora_")[0].rpartition(".")[2],
                tensors[key.replace("_A", "_B")] @ down,
            )
            found[module] = (change.T if "embedding" in key else change) * scales.get(module, scale)
    return found


def adapted(base, source):
    return fresh_logits(base, TOKENS, adapters=[base.adapter(source)], **EXACT)


@pytest.mark.parametrize(
    ("config", "scale", "scales"),
    [
        ({}, 2, {}),
        ({"use_rslora": True}, 4, {}),
        (
            {"r": 16, "rank_pattern": {".*_proj": 4}, "alpha_pattern": {"self_attn.k_proj": 2, "proj": 99}},
            2,
            {"k_proj": 0.5},
        ),
    ],
)
def test_logits_are_those_of_the_merged_weights(base, tmp_path, config, scale, scales):
    folder = write_peft(tmp_path / "peft", base, roles=ROLES, **config)
    expected = checkpoints.logits(TOKENS, changes=changes(folder, scale, **scales))
    assert np.abs(expected - checkpoints.logits(TOKENS)).max() > 0.5
    assert_close(adapted(base, folder), expected, 0.002)


def test_embeddings_and_the_output_can_be_adapted(base, tmp_path, model):
    random, shapes = (
        np.random.default_rng(0),
        {"lm_head.lora_A.weight": (4, WIDTH), "lm_head.lora_B.weight": (VOCAB, 4)},
    )
    shapes |= {
        "model.embed_tokens.lora_embedding_A": (4, VOCAB),
        "model.embed_tokens.lora_embedding_B": (WIDTH, 4),
    }
    more = {
        f"base_model.model.{key}": random.standard_normal(shape, np.float32) / 10
        for key, shape in shapes.items()
    }
    folder = write_peft(tmp_path / "peft", base, more=more)
    assert_close(adapted(base, folder), checkpoints.logits(TOKENS, changes=changes(folder, 2)), 0.002)
    checkpoints.write(tmp_path / "tied", tie_word_embeddings=True)
    with pytest.raises(llamapy.LoadError, match="one tensor for its embeddings and its output"):
        llamapy.Model.from_pretrained(tmp_path / "tied", progress=False).adapter(folder)


@pytest.mark.parametrize("quant", ["f32", "bf16", "q8_0", "q4_0"])
@pytest.mark.parametrize("module", ["lm_head", "model.embed_tokens"])
def test_a_saved_base_layer_must_be_the_bases(tmp_path, quant, module):
    checkpoints.write(tmp_path / "model")
    base = llamapy.Model(llamapy.convert(tmp_path / "model", tmp_path / "base.gguf", quant))
    saved = {f"base_model.model.{module}.base_layer.weight": checkpoints.weights()[f"{module}.weight"].copy()}
    folder = write_peft(tmp_path / "same", base, more=saved)
    assert_close(adapted(base, folder), adapted(base, write_peft(tmp_path / "none", base)), 1e-6)
    for rows in saved.values():
        rows[7] = rows.mean(0)  # as a new token's row is set
    with pytest.raises(llamapy.LoadError, match=rf"{module}\.base_layer\.weight, which is not the base's"):
        base.adapter(write_peft(tmp_path / "changed", base, more=saved))


def test_a_base_layer_is_checked_against_each_base(model, tiny_file, tmp_path):
    rows = next(each.data for each in gguf.GGUFReader(model.path).tensors if each.name == "output.weight")
    folder = write_peft(tmp_path / "peft", model, more={"base_model.model.lm_head.base_layer.weight": rows})
    model.adapter(folder)
    with pytest.raises(llamapy.LoadError, match="not the base's"):
        llamapy.Model(tiny_file(seed=1)).adapter(folder)


def header_of(path, architecture, names, shape=(8, 8), **numbers):
    """Write a file with as much of a base as converting an adapter reads."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({"block_count": 1} | numbers).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    tiny_models.save(writer, {name: np.zeros(shape, np.float32) for name in [*names, "output.weight"]})
    return path


@pytest.mark.parametrize(
    ("architecture", "module", "role", "reason"),
    [
        ("nemotron_h", "backbone.layers.0.mixer.q_proj", "attn_q", "no one tensor"),
        ("nemotron_h", "backbone.layers.0.mixer.k_proj", "attn_k", "no one tensor"),
        ("nemotron_h", "backbone.layers.0.mixer.v_proj", "attn_v", None),
        ("falcon-h1", "model.layers.0.self_attn.v_proj", "attn_v", "may not be as they were trained"),
        ("deepseek2", "model.layers.0.self_attn.q_a_proj", "attn_q_a", "applies no adapter"),
        ("deepseek2", "model.layers.0.self_attn.q_b_proj", "attn_q_b", "applies no adapter"),
        ("deepseek2", "model.layers.0.self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", "applies no adapter"),
        ("deepseek2", "lm_head", "ffn_up", "applies no adapter"),
        ("deepseek2", "model.layers.0.self_attn.o_proj", "attn_output", None),
    ],
)
def test_only_what_is_known_to_be_exact_is_converted(model, tmp_path, architecture, module, role, reason):
    base = header_of(tmp_path / "base.gguf", architecture, [f"blk.0.{role}.weight"])
    halves = {f"base_model.model.{module}.lora_{half}.weight": np.ones((8, 8), np.float32) for half in "AB"}
    folder = write_peft(tmp_path / "peft", model, roles=(), more=halves)
    if reason:
        with pytest.raises(llamapy.LoadError, match=reason):
            llamapy.pull_adapter(folder, base)
    else:
        assert f"blk.0.{role}.weight.lora_a" in llamapy.inspect(llamapy.pull_adapter(folder, base)).tensors


def halves_of(modules, shape):
    random = np.random.default_rng(0)
    return {
        f"base_model.model.model.layers.{module}.lora_{half}.weight": random.standard_normal(size, np.float32)
        for module in modules
        for half, size in (("A", (4, shape[1])), ("B", (shape[0], 4)))
    }


@pytest.mark.parametrize("architecture", ["gemma3n", "gemma4"])
@pytest.mark.parametrize(("in_base", "in_adapter"), [(3, 1), (1, 3), (1, 1)])
def test_gemmas_last_layers_have_no_keys_or_values(model, tmp_path, architecture, in_base, in_adapter):
    names = [f"blk.{n}.attn_q.weight" for n in range(3)] + [f"blk.{n}.attn_v.weight" for n in range(in_base)]
    numbers = {"block_count": 3, "attention.shared_kv_layers": 2}
    base = header_of(tmp_path / "base.gguf", architecture, names, **numbers)
    modules = [f"{n}.self_attn.q_proj" for n in range(3)] + [
        f"{n}.self_attn.v_proj" for n in range(in_adapter)
    ]
    more = halves_of(modules, (8, 8))
    folder = write_peft(tmp_path / "peft", model, roles=(), more=more, target_modules=["q_proj", "v_proj"])
    assert len(llamapy.inspect(llamapy.pull_adapter(folder, base)).tensors) == 2 * (3 + 1)


VALUES = [0, 1, 4, 5, 2, 3, 6, 7]  # 2 groups of 2 heads of 2 channels


@pytest.mark.parametrize(
    ("module", "role", "rows", "columns"),
    [
        ("in_proj_qkv", "attn_qkv", [*range(8), *(8 + n for n in VALUES)], range(8)),
        ("in_proj_z", "attn_gate", VALUES, range(8)),
        ("in_proj_a", "ssm_alpha", [0, 2, 1, 3], range(8)),
        ("in_proj_b", "ssm_beta", [0, 2, 1, 3], range(8)),
        ("out_proj", "ssm_out", range(8), VALUES),
    ],
)
def test_qwens_linear_attention_has_its_heads_reordered(model, tmp_path, module, role, rows, columns):
    numbers, shape = {"ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 8}, (len(rows), 8)
    base = header_of(tmp_path / "base.gguf", "qwen35", [f"blk.0.{role}.weight"], shape, **numbers)
    down, up = (more := halves_of([f"0.linear_attn.{module}"], shape)).values()
    folder = write_peft(tmp_path / "peft", model, roles=(), more=more)
    a, b = (each.data for each in gguf.GGUFReader(llamapy.pull_adapter(folder, base)).tensors)
    assert_close(b @ a, (2 * up @ down)[np.ix_(rows, columns)], 1e-5)


@pytest.mark.parametrize("role", ["attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"])
def test_the_engine_adapts_qwens_linear_attention(mtp_file, tmp_path, role):
    model, name = llamapy.Model(mtp_file()), f"blk.0.{role}.weight"
    n_out, n_in = llamapy.inspect(model.path).tensors[name].shape
    module = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_out": "out_proj"}.get(
        role, f"in_proj_{role[4]}"
    )
    more = halves_of([f"0.linear_attn.{module}"], (n_out, n_in))
    folder = write_peft(tmp_path / "peft", model, roles=(), more=more, target_modules="all-linear")
    assert np.abs(adapted(model, folder) - fresh_logits(model, TOKENS, **EXACT)).max() > 1e-3


def test_an_adapter_of_mlx_lm_is_named(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text(
        '{"fine_tune_type": "lora", "lora_parameters": {"rank": 8}}'
    )
    (tmp_path / "adapters.safetensors").touch()
    with pytest.raises(llamapy.LoadError, match=r"mlx-lm.*mlx_lm\.fuse"):
        model.adapter(tmp_path)


def test_a_gguf_adapter_that_the_engine_would_ignore_is_refused(tiny_file, tmp_path):
    adapter = header_of(tmp_path / "a.gguf", "deepseek2", ["blk.0.attn_q_a.weight.lora_a"])
    with pytest.raises(llamapy.LoadError, match=r"would ignore its blk\.0\.attn_q_a"):
        llamapy.Model(tiny_file("gemma2")).adapter(adapter)


def test_every_listed_architecture_exists():
    from llamapy._safe import lora_targets

    listed = lora_targets.INTERLEAVED | lora_targets._AS_THEY_ARE | lora_targets._REWRITTEN.keys()
    assert listed - set(gguf.MODEL_ARCH_NAMES.values()) == set()


def test_rows_keep_their_order_where_the_engine_rotates_halves(tiny_file, tmp_path):
    model = llamapy.Model(tiny_file("gemma2"))
    folder = write_peft(tmp_path / "peft", model)
    written = gguf.GGUFReader(model.adapter(folder).path).tensors
    up = next(tensor.data for tensor in written if tensor.name == "blk.0.attn_q.weight.lora_b")
    saved = load_file(folder / "adapter_model.safetensors")
    np.testing.assert_array_equal(
        up, 2 * saved["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"]
    )


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias='all'"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed its base"),
        ({"init_lora_weights": "astra"}, "changed its base"),
        ({"use_something_new": True}, "use_something_new"),
        ({"more": {"base_model.model.score.weight": np.ones((2, WIDTH), np.float32)}}, "score.weight"),
    ],
)
def test_what_would_not_be_exact_is_refused_by_name(base, tmp_path, config, named):
    with pytest.raises(llamapy.LoadError, match=named):
        base.adapter(write_peft(tmp_path / "peft", base, **config))


@pytest.mark.parametrize("shape", [{"width": 128}, {"layers": 1}, {"layers": 3}])
def test_an_adapter_of_another_base_is_refused(model, tiny_file, tmp_path, shape):
    with pytest.raises(llamapy.LoadError, match="is for us/base, and not for"):
        model.adapter(write_peft(tmp_path / "peft", llamapy.Model(tiny_file(**shape))))


def test_a_folder_that_was_trained_further_is_converted_again(base, tmp_path):
    folder = write_peft(tmp_path / "peft", base)
    first = adapted(base, folder)
    (write_peft(tmp_path / "later", base, seed=1) / "adapter_model.safetensors").replace(
        folder / "adapter_model.safetensors"
    )
    assert np.abs(adapted(base, folder) - first).max() > 0.1


def test_the_commands_take_and_describe_an_adapter(base, tmp_path):
    folder, target = (
        write_peft(tmp_path / "peft", base, base_model_name_or_path=str(base.path)),
        tmp_path / "lora.gguf",
    )
    cli("convert", folder, target)
    assert_close(adapted(base, target), adapted(base, folder))
    facts = json.loads(cli("info", target, "--json").stdout)
    assert facts["adapter"] == {
        "base": str(base.path),
        "ranks": [4],
        "alpha": None,
        "targets": ["attn_q", "attn_v"],
    }
    assert "q_proj, v_proj" in cli("info", folder).stdout and "4 f16" in cli("info", target).stdout
    expected = base.context(adapters=[base.adapter(folder)]).generate("the", max_tokens=4, temperature=0).text
    assert (
        cli("run", base.path, "the", "--raw", "--lora", folder, "-n", "4", "--temp", "0").stdout.strip()
        == expected.strip()
    )
