"""A model that is larger than its GPUs. Workers that are told of little memory stand for small GPUs."""

import warnings

import pytest
from helpers import GREEDY, assert_close, cli, fresh_logits, tokens, workers

import llamapy
from llamapy._loading import measuring
from llamapy._util import host

pytestmark = pytest.mark.filterwarnings("ignore:.*do not fit the GPUs")

MIB = 2**20
LAYERS, EXPERTS = 12, 3 * 16 * 128 * 256 * 4  # the bytes of one layer's


@pytest.fixture(scope="module")
def moe(tiny_file):
    return tiny_file(layers=LAYERS, width=128, experts=16, n_ctx=65536)


@pytest.fixture(scope="module")
def small(rpc, with_memory):
    """Two unequal workers, which together have half of the memory that the experts take."""
    with workers(with_memory(14), with_memory(22)) as devices:
        yield devices


LITTLE = {"n_ctx": 256, "n_ubatch": 16}


def unused(model, devices, **options):
    with model.context(**options) as context:
        return [0.75 * device.memory_total - context.memory[device.name].total for device in devices]


def test_only_experts_leave_the_gpus_and_each_gpu_is_filled(moe, small):
    with llamapy.Model(moe, devices=small, fit_ctx=LITTLE) as model:
        placement = model.placement
        assert "CPU" not in placement.layers and len(placement.experts) == LAYERS
        assert set(placement.experts.values()) == {"CPU", *(device.name for device in small)}
        assert all(0 <= each < EXPERTS for each in unused(model, small, **LITTLE))
        assert str(placement).count("experts of") == 3
        assert_close(
            fresh_logits(model, "abc", **LITTLE), fresh_logits(llamapy.Model(moe, n_gpu_layers=0), "abc")
        )
        estimate = llamapy.estimate(moe, devices=small, **LITTLE)
        assert [estimate[d.name].weights for d in small] == pytest.approx(
            [placement.bytes[d.name] for d in small], rel=0.01
        )


def test_a_model_that_fits_gets_no_override(tiny_file, small):
    with llamapy.Model(tiny_file(experts=4), devices=small, fit_ctx=LITTLE) as model:
        assert not model._handle.layout.overrides
        assert list(model.placement.experts.values()) == list(model.placement.layers[:-1])


def test_unequal_gpus_are_each_filled_with_a_dense_model(tiny_file, small):
    with llamapy.Model(tiny_file(layers=16, width=256), devices=small, fit_ctx=LITTLE) as model:
        assert "CPU" in model.placement.layers
        assert all(0 <= each < 2.8 * MIB for each in unused(model, small, **LITTLE))
        assert model.context(n_ctx=256).n_seq_max == 32


def test_a_context_grows_on_workers_only_as_far_as_their_memory(tiny_file, small):
    with llamapy.Model(tiny_file(n_ctx=65536), devices=small[:1], fit_ctx={"n_ubatch": 16}) as model:
        context = model.context(n_ubatch=16)
        reply = context.generate(tokens(4100), max_tokens=2, **GREEDY)
        assert (
            reply.tokens
            == llamapy.Model(model.path, n_gpu_layers=0)
            .context()
            .generate(tokens(4100), max_tokens=2, **GREEDY)
            .tokens
        )
        with pytest.raises(llamapy.ContextFullError, match="fit_ctx=60000"):
            context.generate(tokens(60000))
        context.close()


def with_room(monkeypatch, mib):
    monkeypatch.setattr(measuring, "gpu_room", lambda layout: {gpu.name: mib * MIB for gpu in layout.gpus})


@pytest.mark.parametrize(("mib", "n_ctx"), [(260, 32768), (120, 16384)])
def test_room_to_grow_costs_experts_and_never_a_dense_layer(moe, small, monkeypatch, mib, n_ctx):
    with_room(monkeypatch, mib)
    options = {"devices": small[:1], "n_ubatch": 16}
    roomy, plain = (llamapy.estimate(moe, fit_growth=each, **options)[small[0].name] for each in (32768, 0))
    assert roomy.cache == plain.cache and roomy.weights < plain.weights
    assert roomy.weights == llamapy.estimate(moe, fit_ctx=n_ctx, **options)[small[0].name].weights


def test_the_fit_counts_every_option_of_the_context(tiny_file, small):
    path = tiny_file(layers=16, width=256, n_ctx=2048)

    def n_offloaded(**options):
        with llamapy.Model(path, devices=small[1:], fit_ctx={"n_ubatch": 16} | options) as model:
            return 17 - model.placement.layers.count("CPU")

    draft = llamapy.Model(path, devices=small[1:], n_gpu_layers=4)
    assert n_offloaded(type_k="q4_0", type_v="q4_0") > n_offloaded() > n_offloaded(n_ubatch=512)
    assert n_offloaded() > n_offloaded(draft=draft)


@pytest.mark.parametrize(("n_cpu_moe", "n_on_cpu"), [(3, 3), ("all", LAYERS)])
def test_n_cpu_moe(moe, small, n_cpu_moe, n_on_cpu):
    with llamapy.Model(moe, devices=small[:1], n_gpu_layers="all", n_cpu_moe=n_cpu_moe) as model:
        assert list(model.placement.experts.values()) == ["CPU"] * n_on_cpu + [small[0].name] * (
            LAYERS - n_on_cpu
        )
        assert model.placement.bytes["CPU"] == pytest.approx(n_on_cpu * EXPERTS, rel=0.02)


def test_options_for_experts_are_honoured_or_refused(model, path, moe):
    assert "experts of 0-11" in cli("info", moe, "--cpu-moe").stdout
    with pytest.raises(ValueError, match="has no experts"):
        llamapy.Model(path, n_cpu_moe=1)
    with pytest.raises(ValueError, match="needs a model of experts"):
        model.context(moe_cache_size=MIB)


def test_the_cache_of_experts_is_counted(moe, small):
    options = {"devices": small[1:], "n_gpu_layers": "all", "n_cpu_moe": "all", **LITTLE}
    sizes = [
        llamapy.estimate(moe, moe_cache_size=size, **options)[small[1].name].total for size in (0, 8 * MIB)
    ]
    assert sizes[1] - sizes[0] == pytest.approx(8 * MIB, rel=0.25)


@pytest.mark.on_gpus
def test_experts_are_fitted_on_a_gpu_backend(tiny_file, two_gpus, monkeypatch):
    path = tiny_file(layers=6, width=128, experts=16)
    with_room(monkeypatch, 16)
    with llamapy.Model(path, fit_ctx=LITTLE) as model:
        assert set(model.placement.experts.values()) == {"CPU", *(gpu.name for gpu in two_gpus)}
        assert_close(
            fresh_logits(model, "a", **LITTLE), fresh_logits(llamapy.Model(path, n_gpu_layers=0), "a"), 0.05
        )


def test_weights_stay_unpacked_if_only_that_fits(tiny_file, tmp_path, monkeypatch, caplog):
    path = llamapy.quantize(tiny_file(layers=8, width=512), tmp_path / "q4.gguf", "q4_0")

    def is_repacked():
        with caplog.at_level("INFO", "llamapy.engine"):
            caplog.clear()
            llamapy.Model(path, n_gpu_layers=0, fit_ctx={"n_ctx": 16})
        return any("CPU_REPACK model buffer" in line and " 0.00 " not in line for line in caplog.messages)

    if not is_repacked():
        pytest.skip("this engine does not repack Q4_0 for this CPU")
    monkeypatch.setattr(host, "available_memory", lambda: path.stat().st_size)
    assert not is_repacked()


def test_a_gpu_in_main_memory_is_counted_with_it(monkeypatch):
    class Integrated:
        name, takes_available_memory = "iGPU", True

    layout = measuring.Layout(gpus=(Integrated(),))
    with_room(monkeypatch, 100)
    monkeypatch.setattr(host, "available_memory", lambda: 100 * MIB)
    assert measuring.fits({"CPU": 40 * MIB, "iGPU": 50 * MIB}, layout)
    assert not measuring.fits({"CPU": 60 * MIB, "iGPU": 50 * MIB}, layout)


def test_one_warning_says_what_the_fit_has_left_on_the_cpu(moe, tiny_file, small, path, recwarn):
    warnings.simplefilter("always")
    dense = tiny_file(layers=16, width=256)
    for quiet in ({"n_gpu_layers": 2}, {"n_gpu_layers": 0}):
        llamapy.Model(dense, devices=small, **quiet)
    llamapy.Model(path, devices=small, fit_ctx=LITTLE)
    llamapy.Model(moe, devices=small, fit_ctx=LITTLE, n_cpu_moe="all")
    assert not recwarn
    placement = llamapy.Model(dense, devices=small, fit_ctx=LITTLE).placement
    n_experts = list(llamapy.Model(moe, devices=small, fit_ctx=LITTLE).placement.experts.values()).count(
        "CPU"
    )
    assert [str(each.message).partition(" do not fit")[0] for each in recwarn] == [
        f"{placement.layers.count('CPU')} of 17 layers",
        f"the experts of {n_experts} layers",
    ]
    assert all(
        "A smaller quantization" in str(each.message) and each.filename == __file__ for each in recwarn
    )
