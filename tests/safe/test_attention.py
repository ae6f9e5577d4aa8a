"""The shim's attention on the CPU, against the engine's plain products in float32."""

import functools

import numpy as np
import pytest
from generated import attention_models
from helpers import EXACT, assert_close, gpus, tokens

import llamapy
from llamapy._safe.batch import Segment

FLOAT32 = {"type_k": "f32", "type_v": "f32"}
SHAPES = {
    "one query for each head": ("llama", 2, 2, 32),
    "three": ("llama", 6, 2, 64),
    "five, of an odd width": ("llama", 5, 1, 80),
    "many": ("llama", 16, 1, 128),
    "a width that is left to the engine": ("llama", 2, 1, 20),
    "sinks and a window": ("gpt-oss", 4, 2, 32),
    "latent keys": ("deepseek2", 4, 1, 32),
}
# Each step lists sequences and their numbers of tokens. "fork" copies the first sequence to two more.
STEPS = [
    [(0, 1)],
    [(0, 333)],
    [(0, 130), (1, 70)],
    "fork",
    [(0, 1), (1, 1), (2, 1), (3, 1)],
    [(2, 5), (3, 2), (0, 1)],
    *[[(0, 1), (1, 1), (2, 1)]] * 3,
    [(1, 400), (3, 1)],
    [(0, 200)],
    [(0, 1)],
    [(0, 7)],
]


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    @functools.cache
    def write(shape):
        return attention_models.write(tmp_path_factory.mktemp("attention") / "m.gguf", *SHAPES[shape])

    return lambda shape="three", **options: llamapy.Model(write(shape), **options)


def logits_of_each_step(model, **options):
    with model.context(**{"n_ctx": 4096, "n_seq_max": 4, "n_threads": 1} | options) as context:
        handle, batch, rows = context._loop.context, context._loop._owner.batch, []
        context._loop.join()
        handle.clear(range(4))
        for number, step in enumerate(STEPS):
            if step == "fork":
                assert handle.copy(0, 2) and handle.copy(0, 3)
                continue
            parts = [Segment(seq, handle.length(seq), tokens(n, 4 * number + seq), 1) for seq, n in step]
            batch.run(parts)
            rows += [batch.logits(end - 1) for end in np.cumsum([n for _, n in step])]
        return np.array(rows)


@pytest.mark.parametrize("kv_unified", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_any_batch_gets_the_plain_products_logits(shaped, shape, kv_unified):
    model = shaped(shape)
    expected = logits_of_each_step(model, **EXACT)
    # The engine's own flash attention rounds a float32 cache to half precision.
    assert_close(logits_of_each_step(model, kv_unified=kv_unified, **FLOAT32), expected, 0.01)


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_0", "q5_1", "iq4_nl"])
def test_each_type_of_cache_is_read_as_well_as_the_engine_reads_it(shaped, kind):
    model = shaped()
    expected = logits_of_each_step(model, **EXACT)
    ours, engines = (
        np.abs(logits_of_each_step(model, type_k=kind, type_v=kind, flash_attn=choice) - expected).mean()
        for choice in ("auto", True)
    )
    assert 0 < ours < 1.1 * engines and ours != engines


def test_the_number_of_threads_does_not_change_a_bit(shaped):
    one, two = (logits_of_each_step(shaped(), n_threads=count) for count in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_a_hook_between_its_nodes_changes_nothing(shaped):
    hooks = {"l_out-*": lambda *_: None}
    np.testing.assert_array_equal(logits_of_each_step(shaped(), hooks=hooks), logits_of_each_step(shaped()))


@pytest.mark.on_gpus
@pytest.mark.parametrize(
    ("load", "options"), [({"n_gpu_layers": 2}, {}), ({}, {"offload_kqv": False})], ids=str
)
def test_it_takes_only_the_cpus_layers(shaped, load, options):
    expected = logits_of_each_step(shaped(n_gpu_layers=0), **EXACT)
    assert_close(logits_of_each_step(shaped(**load if gpus() else {}), **options), expected, 0.05)
