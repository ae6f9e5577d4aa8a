import gguf
import numpy as np
import pytest
from generated import tiny_models
from helpers import GREEDY, assert_close, fresh_logits, script, tokens

import llamapy

pytestmark = pytest.mark.on_gpus

PROMPT = tokens(20)


def logits(context):
    return context.sequence().feed(PROMPT).logits


def test_each_context_has_its_own_adapters(model, adapter_paths):
    base, adapters = fresh_logits(model, PROMPT), [model.adapter(path) for path in adapter_paths]
    first, second = (model.context(adapters=[adapter]) for adapter in adapters)
    one, two = logits(first), logits(second)
    assert min(np.abs(a - b).max() for a, b in [(one, two), (one, base), (two, base)]) > 0.1
    assert first.adapters == {adapters[0]: 1}
    for nothing in (None, {adapters[0]: 0}):
        first.set_adapters(nothing)
        assert (logits(first) == base).all()
    assert_close(logits(second), two, 1e-3)


def test_scaled_adapters_equal_merged_weights(model, adapter_paths, tmp_path):
    scales, merged = (
        dict(zip(adapter_paths, (0.5, -0.25), strict=True)),
        tiny_models.write(tmp_path / "m.gguf"),
    )
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(merged, "r+").tensors}
    for path, scale in scales.items():
        halves = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
        for name in ("blk.0.attn_v.weight", "blk.1.attn_v.weight"):
            weights[name] += scale * halves[f"{name}.lora_b"] @ halves[f"{name}.lora_a"]
    context = model.context(adapters={model.adapter(path): scale for path, scale in scales.items()})
    assert_close(logits(context), fresh_logits(llamapy.Model(merged), PROMPT))


def test_a_change_drops_what_was_cached_or_saved(model, context, adapter_paths, tmp_path):
    adapter, sequence, sibling = (
        model.adapter(adapter_paths[0]),
        context.sequence().feed(PROMPT),
        model.context(),
    )
    sequence.save(tmp_path / "base")
    sibling.generate(PROMPT, max_tokens=1)
    context.set_adapters([adapter])
    assert context.generate(PROMPT, max_tokens=1).usage.cached_tokens == 0
    assert sibling.generate(PROMPT, max_tokens=1).usage.cached_tokens == 19
    expected = fresh_logits(model, PROMPT, adapters=[adapter])
    assert_close(sequence.logits, expected)
    assert_close(model.context(adapters=[adapter]).load(tmp_path / "base").logits, expected)


def test_a_state_saved_under_another_alpha_is_recomputed(model, tmp_path):
    weak, strong = (model.adapter(tiny_models.write_adapter(tmp_path / f"{a}", 1, alpha=a)) for a in (1, 8))
    model.context(adapters=[weak]).sequence().feed(PROMPT).save(tmp_path / "saved")
    loaded = model.context(adapters=[strong]).load(tmp_path / "saved")
    assert_close(loaded.logits, fresh_logits(model, PROMPT, adapters=[strong]))


def test_many_adapters_loaded_after_the_context(path, tmp_path):
    """Each adds nodes to the graph, and the engine aborts when those run out."""
    source = """
        context = (model := llamapy.Model(path)).context()
        context.generate("a", max_tokens=1)
        context.set_adapters([model.adapter(sys.argv[2]) for _ in range(300)])
        print(len(context.generate("a", max_tokens=2, ignore_eos=True).tokens))
    """
    assert script(source, path, tiny_models.write_adapter(tmp_path / "a.gguf", 1)).stdout == "2\n"


def test_a_change_waits_for_earlier_requests(model, context, adapter_paths):
    expected = model.context().generate(PROMPT, max_tokens=200, **GREEDY).tokens
    stream = context.stream(PROMPT, max_tokens=200, **GREEDY)
    context.set_adapters([model.adapter(adapter_paths[0])])
    assert [token for chunk in stream for token in chunk.tokens] == expected


def test_a_context_keeps_a_closed_adapter(model, adapter_paths):
    with model.adapter(adapter_paths[0]) as adapter:
        context, expected = model.context(adapters=[adapter]), fresh_logits(model, PROMPT, adapters=[adapter])
    assert (logits(context) == expected).all()
    with pytest.raises(llamapy.ClosedError, match="adapter"):
        model.context(adapters=[adapter])


def test_adapters_that_do_not_fit(model, context, path, adapter_paths, tmp_path):
    wide = tiny_models.write_adapter(tmp_path / "wide.gguf", 1, width=128)
    deep = tiny_models.write_adapter(tmp_path / "deep.gguf", 1, layers=3)
    other = tiny_models.write_adapter(tmp_path / "other.gguf", 1, architecture="gemma2")
    for file, reason in {path: "adapter", wide: "shape", deep: "does not exist", other: "arch"}.items():
        with pytest.raises(llamapy.LoadError, match=f"gguf: .*{reason}"):
            model.adapter(file)
    with pytest.raises(FileNotFoundError):
        model.adapter(tmp_path / "absent.gguf")
    with pytest.raises(ValueError, match="another Model"):
        context.set_adapters([llamapy.Model(path).adapter(adapter_paths[0])])
    with pytest.raises(TypeError, match=r"Model\.adapter"):
        context.set_adapters([adapter_paths[0]])
    with pytest.raises(ValueError, match="scale"):
        context.set_adapters({model.adapter(adapter_paths[0]): float("nan")})
    assert (logits(context) == fresh_logits(model, PROMPT)).all()


def test_an_embedder_takes_adapters(model, adapter_paths, tiny_file):
    adapter = model.adapter(adapter_paths[0])
    plain, off, adapted = (model.embedder(adapters=each) for each in (None, {adapter: 0}, [adapter]))
    adapter.close()
    assert_close(off.embed("a b"), plain.embed("a b"), 1e-5)
    assert abs(adapted.embed("a b") - plain.embed("a b")).max() > 0.02
    with pytest.raises(ValueError, match="another Model"):
        llamapy.Model(tiny_file(seed=1)).embedder(adapters=[model.adapter(adapter_paths[0])])
