"""Real splits. The engine takes a worker's device for a GPU, so two on loopback stand for two GPUs."""

import collections
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import GREEDY, assert_close, cli, fresh_logits, press_ctrl_c, script, tokens, wait_until, workers

import llamapy

PROMPT = "The capital of France is"
MIB = 2**20
ENGINES_ATTENTION = {"n_ctx": 64, "flash_attn": True}  # a worker has no other, and ours rounds differently


@pytest.fixture(scope="module")
def pair(rpc):
    with workers() as devices:
        yield devices


def counts(model, devices):
    found = collections.Counter(model.placement.layers)
    return [found[device.name] for device in devices] + [found["CPU"]]


def test_connected_devices_are_listed(pair):
    assert llamapy.devices()[-3:-1] == pair
    assert all(device.kind == "gpu" and device.memory_free > 0 for device in pair)
    assert llamapy.connect(pair[0].description.replace("127.0.0.1", "localhost")) == pair[:1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tensor_split": [3, 1]}, [24, 7, 0]),
        ({"tensor_split": [1, 1]}, [16, 15, 0]),
        ({"tensor_split": [0, 1]}, [0, 31, 0]),
        ({"tensor_split": [1, 1], "n_gpu_layers": 10}, [5, 5, 21]),
        ({"tensor_split": [1, 1], "tensor_overrides": {r"ffn_(up|down)": "CPU"}}, [16, 15, 0]),
    ],
    ids=str,
)
def test_placement_and_logits_with_two_contexts(pair, smol, options, expected):
    with llamapy.Model(smol.path, devices=pair, **options) as model:
        assert counts(model, pair) == expected
        sizes, layer = model.placement.bytes, 6.76 * MIB
        if "tensor_overrides" in options:
            layer -= 2 * 576 * 1536 * 2
        assert sizes.get(pair[0].name, 0) == pytest.approx(expected[0] * layer, rel=0.01)
        with ThreadPoolExecutor(2) as pool:
            both = list(pool.map(lambda _: fresh_logits(model, PROMPT, **ENGINES_ATTENTION), range(2)))
    for logits in both:
        assert_close(logits, fresh_logits(smol, PROMPT, **ENGINES_ATTENTION), 1e-3)


@pytest.fixture(scope="module")
def deep(tiny_file):
    """With the output layer, 8 layers of 2.5 MiB or less."""
    return tiny_file(layers=7, width=256)


def test_every_way_to_name_devices_and_shares(pair, deep):
    a, b = pair
    first = llamapy.devices().index(a)
    cases = [
        ({"devices": [a.name, first + 1], "tensor_split": np.array([3, 1])}, [6, 2, 0]),
        ({"devices": [b, a], "tensor_split": (0.75, 0.25)}, [2, 6, 0]),
        ({"tensor_split": {b: 1, a.name: 3}}, [6, 2, 0]),
        ({"devices": pair, "tensor_split": [1]}, [8, 0, 0]),
        ({"devices": pair}, [4, 4, 0]),
        ({"devices": b.name, "n_gpu_layers": "all"}, [0, 8, 0]),
        ({"devices": pair, "split_mode": "none"}, [8, 0, 0]),
        ({"devices": pair, "main_gpu": 1}, [0, 8, 0]),
        ({"devices": pair, "main_gpu": b, "split_mode": "none", "n_gpu_layers": 3}, [0, 3, 5]),
        ({"devices": pair, "n_gpu_layers": 0}, [0, 0, 8]),
    ]
    if not first:  # no GPU of this machine comes before the workers
        cases += [({"tensor_split": [3, 1]}, [6, 2, 0]), ({}, [0, 0, 8])]
    for options, expected in cases:
        with llamapy.Model(deep, **options) as model:
            assert counts(model, pair) == expected, options


def test_the_output_head_can_stay_on_the_cpu_and_a_tensor_can_go_to_a_gpu(pair, deep, smol):
    with llamapy.Model(smol.path, devices=pair[:1], tensor_overrides={r"^output\.weight": "CPU"}) as model:
        assert model.placement.bytes[pair[0].name] == pytest.approx(30 * 6.76 * MIB, rel=0.01)
    with llamapy.Model(deep, n_gpu_layers=0, tensor_overrides={r"blk\.[01]\.ffn_up": pair[1]}) as model:
        assert model.placement.bytes[pair[1].name] == 2 * 512 * 256 * 4
        assert_close(fresh_logits(model, "abc"), fresh_logits(llamapy.Model(deep, n_gpu_layers=0), "abc"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tensor_split": [1, 1, 1]}, "3 shares, but there are 2"),
        ({"tensor_split": [1] * 99}, "99 shares"),
        ({"tensor_split": [-1, 2]}, "none negative"),
        ({"tensor_split": [math.nan, 1]}, "finite"),
        ({"tensor_split": [math.inf, 1]}, "finite"),
        ({"tensor_split": [0, 0]}, "not all zero"),
        ({"tensor_split": []}, "not all zero"),
        ({"tensor_split": {"CPU": 1}}, "not in devices"),
        ({"tensor_split": {"RPC99": 1}}, "no device 'RPC99'"),
        ({"tensor_split": [1, 1], "split_mode": "none"}, "uses one GPU"),
        ({"tensor_split": [1, 1], "n_gpu_layers": 0}, "no layers to share"),
        ({"main_gpu": 2}, "not one of the GPUs"),
        ({"main_gpu": 0, "split_mode": "layer"}, "no effect"),
        ({"split_mode": "row"}, 'lacks split_mode="row"'),
        ({"split_mode": "tensor"}, "can abort on a worker"),
        ({"tensor_overrides": {"exps": "CPU"}}, "matches none of .*blk.N.ffn_up"),
        ({"vocab_only": True}, "no weights to place"),
    ],
    ids=str,
)
def test_a_request_that_cannot_be_met_lists_the_devices(pair, deep, options, reason):
    with pytest.raises(llamapy.DeviceError, match=f"{reason}.*The devices are .*{pair[1].name}"):
        llamapy.Model(deep, devices=pair, **options)


def test_the_estimate_is_per_device(pair, smol_q8):
    options = {"devices": pair, "tensor_split": [3, 1], "n_gpu_layers": 20}
    estimate = llamapy.estimate(smol_q8.path, n_ctx=2048, **options)
    with llamapy.Model(smol_q8.path, **options) as model, model.context(n_ctx=2048) as context:
        assert estimate.keys() == context.memory.keys() == {"CPU", pair[0].name, pair[1].name}
        for device in pair:
            assert estimate[device.name].total == pytest.approx(context.memory[device.name].total, rel=0.1)


def test_all_features_from_many_threads_on_a_split_model(pair, path, adapter_paths, tmp_path):
    def use(model, seed):
        with model.adapter(adapter_paths[0]) as adapter, model.context(adapters=[adapter]) as context:
            context.sequence().feed(tokens(20, seed)).save(tmp_path / str(seed))
            with model.context(adapters=[adapter]) as other, model.embedder() as embedder:
                reply = other.load(tmp_path / str(seed)).fork().generate(max_tokens=8, **GREEDY)
                return (
                    reply.tokens,
                    embedder.embed("abc").round(2).tolist(),
                    context.score("abc").perplexity // 1,
                )

    with llamapy.Model(path, devices=pair) as split, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: use(split, seed), range(12)))
    assert results == [use(llamapy.Model(path, n_gpu_layers=0), seed) for seed in range(12)]


def test_a_context_goes_on_after_its_sibling_has_freed_memory_on_the_worker(start_worker, path):
    source = """
        model = llamapy.Model(path, devices=llamapy.connect(sys.argv[2]))
        sequence = model.context().sequence().feed("abc").feed([5]).feed([6])
        model.context().close()
        print(len(sequence.feed([7])))
    """
    assert script(source, path, start_worker().address).stdout == "6\n"


def test_auto_fits_as_many_layers_as_small_devices_hold(start_worker, with_memory, smol):
    source = """
        import warnings
        warnings.filterwarnings("ignore", ".* of 31 layers do not fit")
        import pytest
        small, large, tiny = (llamapy.connect(address)[0] for address in sys.argv[2:])
        def load(**options):
            return llamapy.Model(path, devices=[small, large], **options)
        def fits(model):
            memory = model.context().memory
            return all(memory[d.name].total <= 0.75 * d.memory_free for d in (small, large))
        def offloaded(model):
            return sum(name != "CPU" for name in model.placement.layers)
        model = load()
        count = offloaded(model)
        assert 0 < count < 31 and fits(model), model.placement
        assert offloaded(load(fit_ctx=256)) > count
        reply = model.context().generate("The capital of France is", max_tokens=1, temperature=0)
        assert reply.text == " Paris"
        with pytest.raises(llamapy.DeviceError, match="not one layer"):
            llamapy.Model(path, devices=[tiny])
    """
    script(source, smol.path, *(start_worker(env=with_memory(mib)).address for mib in (100, 200, 8)))


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (None, "cannot reach"),
        (b"", "did not answer in 3 seconds"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n" * 2, "not a worker"),
        (b"\x03" + bytes(7) + b"\x02\x00\x00", "incompatible"),
        (b"\x1c" + bytes(7) + b"\x63" + bytes(27), "version"),
    ],
    ids=["closed", "silent", "web server", "old protocol", "future protocol"],
)
def test_what_is_not_a_usable_worker_is_a_prompt_error(rpc, answer, reason):
    def reply():
        for _ in range(2):
            with server.accept()[0] as connection:
                with connection.makefile("rb") as reader:  # the engine sends its greeting in parts
                    reader.read(33)
                connection.sendall(answer)
            if reason != "version":  # only then does the engine follow our greeting with its own
                return

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if answer is not None:
            server.listen()
        if answer:
            threading.Thread(target=reply, daemon=True).start()
        done = cli("devices", "--rpc", f"127.0.0.1:{server.getsockname()[1]}", status=1, timeout=60)
    assert reason in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_a_worker_lost_while_unused_is_an_error(start_worker, path):
    source = """
        import contextlib, psutil, pytest, time
        (device,) = llamapy.connect(sys.argv[2])
        llamapy.Model(path, devices=[device]).close()
        worker = psutil.Process(int(sys.argv[3]))
        worker.kill()
        with contextlib.suppress(psutil.NoSuchProcess):  # Windows has no zombies
            while worker.num_threads() > 1 or worker.status() != "zombie":
                time.sleep(0.01)
        with pytest.raises(llamapy.DeviceError, match="worker at"):
            llamapy.Model(path, devices=[device])
        assert llamapy.devices()[-2].memory_total == 0
        assert llamapy.Model(path).context().generate("a", max_tokens=1, ignore_eos=True).tokens
    """
    worker = start_worker()
    script(source, path, worker.address, worker.process.pid)


def test_the_worker_and_the_placement_flags(start_worker, deep):
    first, second = start_worker(), start_worker()
    flags = ["--rpc", f"{first.address},{second.address}"]
    assert "RPC1" in cli("devices", *flags).stdout
    flags += ["-dev", "RPC0,RPC1", "-ts", "3,1", "-ngl", "4", "-sm", "layer", "-ot", r"blk\.6\.ffn_up=CPU"]
    rows = [
        line.split()[:3]
        for line in cli("info", deep, *flags).stdout.splitlines()
        if "#" in line or "..." in line
    ]
    assert rows == [["CPU", "0-3", "4"], ["RPC0", "4-6", "3"], ["RPC1", "7", "1"]]
    options = ["a", "--temp", "0", "-n", "8"]
    assert cli("run", deep, *options, *flags).stdout == cli("run", deep, *options, "-ngl", "0").stdout

    port = first.address.partition(":")[2]
    assert "Address already in use" in cli("worker", "--port", port, status=1).stderr
    press_ctrl_c(first.process)
    wait_until(lambda: first.process.poll() is not None)
    assert first.process.returncode == 130


def test_a_worker_off_loopback_warns_before_it_listens(rpc):
    """As an error, the warning keeps the test from ever listening there."""
    source = """
        import pytest, warnings
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="no authentication"):
            llamapy.serve(0, host="0.0.0.0")
    """
    script(source, timeout=60)
