"""What can be known of a model on the hub before it is downloaded."""

import json
import mmap
import re
from pathlib import Path

import checkpoints
import pytest
from generated import shaped_models
from helpers import cli, script

import llamapy

pytestmark = pytest.mark.one_engine

ESTIMATE = "print(llamapy.estimate(path, n_ctx=512))"


def estimates(hub, *arguments):
    lines = cli("estimate", *arguments, "--json", env=hub.env).stdout.splitlines()
    return [json.loads(line) for line in lines]


def shards_of(first, name):
    shards = sorted(first.parent.glob(first.name.replace("00001", "*")))
    return {
        f"{name}-0000{n}-of-0000{len(shards)}.gguf": each.read_bytes() for n, each in enumerate(shards, 1)
    }


@pytest.fixture(scope="module")
def real_shape(tmp_path_factory):
    with shaped_models.write_hollow(tmp_path_factory.mktemp("real") / "m.gguf", "1b").open("rb") as file:
        yield file.name, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def test_a_real_shape_takes_under_2_percent_of_its_bytes_and_agrees_with_the_file(hub, real_shape):
    file, data = real_shape
    hub.files = {"m-Q8_0.gguf": data}
    (remote,), (local,) = estimates(hub, "us/model"), estimates(hub, file)
    assert (hub.downloads, 0 < hub.n_sent < 0.02 * len(data), len(data) > 2**30) == ([], True, True)
    assert (remote["quant"], Path(remote["file"])) == ("Q8_0", Path("us/model/m-Q8_0.gguf"))
    assert (remote["size"], remote["placement"]) == (local["size"], local["placement"])
    assert remote["max_length"] == pytest.approx(local["max_length"], rel=0.2) != 0  # free memory varies
    assert script(ESTIMATE, "us/model", env=hub.env).stdout == script(ESTIMATE, file).stdout


def test_every_quantization_is_listed_with_every_shard_and_the_projector(hub, tiny_file, seeing_files):
    model, projector = seeing_files("idefics3")
    first = tiny_file(shard_tensors=8, width=256)
    hub.files = shards_of(first, "Q8_0/m-Q8_0") | {"m-Q4_K_M.gguf": model.read_bytes(), "imatrix.gguf": b""}
    rows = [re.split("  +", line) for line in cli("estimate", "us/model", env=hub.env).stdout.splitlines()]
    assert [row[0] for row in rows] == ["quant", "Q4_K_M", "Q8_0"]
    assert rows[2][1:] == ["6 MiB", "512 tokens", "3 on CPU"]
    assert [each["quant"] for each in estimates(hub, "us/model:q8_0")] == ["Q8_0"]
    source = "print(sorted(llamapy.inspect(path).tensors.items()))"
    assert script(source, "us/model:q8_0", env=hub.env).stdout == script(source, first).stdout

    hub.files["mmproj-F16.gguf"] = projector.read_bytes()
    expected = llamapy.estimate(model, n_ctx=512, mmproj=projector)
    assert script(ESTIMATE, "us/model", env=hub.env).stdout == f"{expected}\n"
    assert hub.downloads == []


def test_the_longest_context_is_the_longest_that_opens(start_worker, with_memory, tiny_file):
    file, worker = tiny_file(n_ctx=2**16), start_worker(env=with_memory(24))
    source = """
        import pytest
        options = {"devices": llamapy.connect(sys.argv[2])}
        (estimate,) = llamapy.estimate_all(path, **options)
        with llamapy.Model(path, **options) as model:
            assert estimate.placement.layers == model.placement.layers
            assert estimate.placement.bytes == pytest.approx(model.placement.bytes, abs=2**14)
        room = 0.75 * options["devices"][0].memory_total
        sizes = estimate.max_length, estimate.max_length + 256
        taken = [llamapy.estimate(path, n_ctx=n, n_gpu_layers="all", **options)["RPC0"].total for n in sizes]
        assert 0 < estimate.max_length < 2**16 and taken[0] <= room < taken[1], (estimate, taken)
        (too_large,) = llamapy.estimate_all(sys.argv[3], **options)
        assert (too_large.max_length, too_large.placement) == (0, None), too_large
    """
    script(source, file, worker.address, tiny_file(filler=100_000))


def test_info_and_a_vocabulary_need_only_the_header(hub, tiny_file):
    file = tiny_file(width=512, layers=4)
    hub.files = {"m-Q8_0.gguf": b"not this one", "m-Q4_K_M.gguf": file.read_bytes()}
    remote, local = (
        json.loads(cli("info", each, "--json", env=hub.env).stdout) for each in ("us/model", file)
    )
    assert remote["placement"].pop("bytes") == pytest.approx(local["placement"].pop("bytes"), abs=2**14)
    assert {key for key in local if remote[key] != local[key]} == {"file", "description"}
    assert "would hold here  512 tokens" in cli("info", "us/model", env=hub.env).stdout
    source = "print(llamapy.Model.from_pretrained(path, vocab_only=True).tokenize('the cat'))"
    assert script(source, "us/model", env=hub.env).stdout == script(source, file).stdout
    assert hub.downloads == []


def test_what_is_downloaded_is_read_from_the_disk_and_offline(hub, path):
    hub.files = {"m-Q8_0.gguf": path.read_bytes()}
    file = cli("pull", "us/model", env=hub.env).stdout.strip()
    assert ([each["file"] for each in estimates(hub, "us/model")], hub.n_sent) == ([file], 0)
    hub.env["HF_HUB_OFFLINE"] = "1"
    assert [each["file"] for each in estimates(hub, "us/model")] == [file]


def test_a_mirror_without_ranges_will_do(hub, tiny_file):
    file = tiny_file(filler=16_000)
    hub.files, hub.knows_ranges = {"m.gguf": file.read_bytes()}, False
    assert script(ESTIMATE, "us/model", env=hub.env).stdout == script(ESTIMATE, file).stdout


@pytest.mark.parametrize(
    ("cut", "reason"), [(0, "it is not a GGUF file"), (200, "header is truncated"), (-999, "it is truncated")]
)
def test_a_damaged_file_is_named_as_on_the_hub(hub, path, cut, reason):
    hub.files = {"m.gguf": path.read_bytes()[:cut] or b"x" * 2**20}
    error = cli("estimate", "us/model", env=hub.env, status=1).stderr
    assert "cannot load us/model/m.gguf" in error and reason in error
    assert hub.n_sent <= 2**16


def test_safetensors_have_a_header_once_they_are_converted(hub, tmp_path):
    checkpoints.write(tmp_path / "source")
    hub.files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    assert "pull it first" in cli("estimate", "us/model", env=hub.env, status=1).stderr
    assert hub.downloads == []
    file = cli("pull", "us/model", env=hub.env).stdout.strip()
    assert [each["file"] for each in estimates(hub, "us/model")] == [file]


def test_an_unknown_type_of_tensor_is_refused_from_the_header_with_one_complaint(hub, path):
    data = bytearray(path.read_bytes() + bytes(2**22))
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    data[at : at + 4] = (999).to_bytes(4, "little")
    hub.files = {"m.gguf": bytes(data)}
    done = cli("estimate", "us/model", "-v", env=hub.env, status=1)
    assert (done.stderr.count("invalid ggml type 999"), hub.n_sent) == (
        2,
        2**16,
    )  # in the log, and in the error
