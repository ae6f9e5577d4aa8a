"""`from_pretrained` against a stand-in hub on loopback."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import checkpoints
import pytest
from helpers import NO_LINKS, WINDOWS, cli, script

import llamapy
from llamapy._loading import hub_names

pytestmark = pytest.mark.one_engine


def test_quant_picks_a_file_or_its_shards(hub, tiny_file, path):
    first = tiny_file(shard_tensors=8)
    shards = sorted(first.parent.glob(first.name.replace("00001", "*")))
    names = [f"Q8_0/m-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    hub.files = {name: shard.read_bytes() for name, shard in zip(names, shards, strict=True)}
    hub.files |= dict.fromkeys(["m.Q4_K_M.gguf", "m.Q4_K_S.gguf"], path.read_bytes())
    # Its bytes are its own, since a cache with links fetches equal files once.
    hub.files["mmproj-Q8_0.gguf"] = path.read_bytes() + bytes(32)

    choices = f"{names[0]}, m.Q4_K_M.gguf, m.Q4_K_S.gguf\n"
    assert hub.refusal("us/model:m").endswith(
        f"several GGUF files; set --quant to a part of one name: {choices}"
    )
    assert hub.refusal("us/model", "-q", "q2_k").endswith(choices)
    assert hub.downloads == []
    assert hub.open("-q", "q4_k_m") == hub.open() == "m.Q4_K_M.gguf"
    assert hub.open("-q", "q8_0") == "m-Q8_0-00001-of-00003.gguf"
    assert hub.downloads == ["m.Q4_K_M.gguf", "mmproj-Q8_0.gguf", *names]

    del hub.files[names[1]]
    assert f"lacks the shard {names[1]}" in hub.refusal("us/model", "-q", "q8_0")


def test_a_download_shows_a_bar_and_then_works_offline(hub, path):
    hub.files = {"only.gguf": path.read_bytes(), "README.md": b"hello"}
    source = """
        import contextlib, io
        class Terminal(io.StringIO):
            isatty = lambda self: True
        with contextlib.redirect_stderr(Terminal()) as bar:
            llamapy.Model.from_pretrained("us/model")
        assert "100%" in bar.getvalue(), bar.getvalue()
    """
    script(source, env=hub.env | {"TQDM_POSITION": "-1"})
    assert hub.open() == hub.open(HF_HUB_OFFLINE="1") == "only.gguf"
    assert hub.downloads == ["only.gguf"]


def test_safetensors_are_converted_and_nothing_else_is_fetched(hub, tmp_path):
    checkpoints.write(tmp_path / "source", shards=2)
    needed = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    hub.files = needed | {"pytorch_model.bin": b"x", "onnx/model.safetensors": b"x"}
    assert hub.open().endswith("-f16.gguf")
    assert hub.open(HF_HUB_OFFLINE="1") == hub.open()
    assert sorted(hub.downloads) == sorted(needed)


@pytest.mark.parametrize("lost", ["tokenizer_config.json", "tokenizer.json", "model.safetensors"])
def test_offline_a_download_that_was_cut_says_so(hub, tmp_path, lost):
    checkpoints.write(tmp_path / "source")
    hub.files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    hub.open()
    assert hub.downloads[-1] == "model.safetensors"
    shutil.rmtree(tmp_path / "home/models")
    next((tmp_path / "home/hub").glob(f"*/snapshots/*/{lost}")).unlink()
    hub.env["HF_HUB_OFFLINE"] = "1"
    assert f"is incomplete: it lacks {lost}" in hub.refusal("us/model")


def test_a_cached_conversion_that_does_not_load_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAPY_CACHE", str(tmp_path / "cache"))
    checkpoints.write(tmp_path / "source")
    with llamapy.Model.from_pretrained(tmp_path / "source", progress=False) as model:
        whole = model.path.read_bytes()
    model.path.write_bytes(whole[:-1000])
    assert llamapy.Model.from_pretrained(tmp_path / "source", progress=False).path.read_bytes() == whole


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.files = {"config.json": b'{"architectures": ["GPT2LMHeadModel"]}', "model.safetensors": b"x"}
    assert "GPT2LMHeadModel" in hub.refusal("us/model")
    assert hub.downloads == ["config.json"]


def test_an_unknown_repository(hub):
    assert (
        hub.refusal("us/other")
        == "llamapy: us/other is neither a path nor a hub repository that you can read\n"
    )


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("f16", ["m-fp16.gguf"]),
        ("BF16", ["m-BF16.gguf"]),
        ("q4_k", ["m_q4_k.gguf"]),
        ("q4_0", []),
        ("iq4_0", ["IQ4_0.gguf"]),
    ],
)
def test_a_quant_matches_whole_words(quant, expected):
    assert (
        hub_names.matching(
            ["m-fp16.gguf", "m-BF16.gguf", "m_q4_k.gguf", "m_q4_k_m.gguf", "IQ4_0.gguf"], quant
        )
        == expected
    )


def test_a_name_or_a_url_can_pick_the_file(hub, path):
    hub.files = dict.fromkeys(["m-Q4_K_M.gguf", "m-Q8_0.gguf"], path.read_bytes())
    for name in ("us/model:q8_0", "https://hf.co/us/model/resolve/main/m-Q8_0.gguf?download=true"):
        assert hub.open(name=name) == "m-Q8_0.gguf"
    assert "give only one" in hub.refusal("us/model:Q8_0", "-q", "q4_k_m")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("hf.co/us/m.1-GGUF:Q8_0", ("us/m.1-GGUF", "Q8_0", None)),
        ("https://hf.co/us/m/", ("us/m", None, None)),
        ("https://hf.co/us/m/tree/refs%2Fpr%2F2/Q6_K", ("us/m", "Q6_K", "refs/pr/2")),
        ("https://hf.co/us/m/blob/v2/a/m-00002-of-00002.gguf", ("us/m", "a/m-00001-of-00002.gguf", "v2")),
        ("hf://us/m/a%20b.gguf", ("us/m", "a b.gguf", None)),
        ("hf://models/us/m/f.gguf", ("us/m", "f.gguf", None)),
        ("hf://us/m@main/a/b/f.gguf", ("us/m", "a/b/f.gguf", "main")),
        ("https://www.hf.co/us/m", ("us/m", None, None)),
        ("us/m:a/b c.gguf", ("us/m", "a/b c.gguf", None)),
        ("https://example.com/us/m", None),
        ("models/m.gguf", None),
    ],
)
def test_hub_names(source, expected):
    assert hub_names.parse(source, None, None) == expected


def test_helpers_are_never_taken_for_the_model():
    helpers = ["imatrix.gguf", "m.imatrix.gguf", "imatrix_x.gguf", "mmproj-F16.gguf", "MTP/m-Q4_K_M.gguf"]
    helpers += [f"{kind}-m-Q4_K_M.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "draft")]
    assert hub_names.models_among(helpers) == []
    assert hub_names.models_among([*helpers, "m-draft-Q4_K_M.gguf", "m-Q8_0.gguf"]) == ["m-Q8_0.gguf"]
    for model in ("m-MTP-Q8_0.gguf", "m-IQ4_XS-imatrix.gguf", "drafty-Q8_0.gguf"):
        assert hub_names.models_among([*helpers, model]) == [model]


def test_offline_an_earlier_revision_will_do(hub, path):
    hub.files = dict.fromkeys(["m-Q4_0.gguf", "m-Q8_0.gguf"], path.read_bytes())
    hub.open("-q", "q8_0")
    hub.commit = "b" * 40
    hub.open("-q", "q4_0")
    hub.env["HF_HUB_OFFLINE"] = "1"
    assert hub.open("-q", "q8_0") == "m-Q8_0.gguf"
    assert "no GGUF file" in hub.refusal("us/model", "-q", "q8_0", "--revision", "main")


def test_offline_a_conversion_outlives_its_download(hub, tmp_path):
    checkpoints.write(tmp_path / "source")
    hub.files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    converted = hub.open()
    shutil.rmtree(tmp_path / "home/hub")
    hub.env["HF_HUB_OFFLINE"] = "1"
    assert hub.open() == converted
    assert "cannot download them/model" in hub.refusal("them/model")


def listed(hub):
    return [re.split(r"  +", line)[:2] for line in cli("list", env=hub.env).stdout.splitlines()[1:]]


def files_under(folder):
    return {file for file in folder.rglob("*") if file.is_file() and ".locks" not in file.parts}


def test_pull_list_and_remove_downloads(hub, tiny_file, seeing_files, tmp_path):
    path, projector = seeing_files("gemma3")
    assert listed(hub) == []
    hub.files = dict.fromkeys(["m-Q4_K_M.gguf", "m-F16.gguf"], path.read_bytes())  # one blob
    shards = sorted(tiny_file(shard_tensors=10).parent.glob("*-of-00003.gguf"))[:3]
    hub.files |= {f"m-Q8_0-0000{n}-of-00003.gguf": shard.read_bytes() for n, shard in enumerate(shards, 1)}
    hub.files |= {"mmproj-F16.gguf": projector.read_bytes(), "notes.txt": b"another program's"}
    assert len(cli("pull", "us/model", "us/model:f16", "us/model:q8_0", env=hub.env).stdout.split()) == 3
    script(
        "import huggingface_hub as h; h.hf_hub_download('us/model', 'notes.txt')",
        env=hub.env | {"TQDM_DISABLE": "1"},
    )
    quants = [[f"us/model:{quant}", "gguf"] for quant in ("F16", "Q4_K_M", "Q8_0")]
    assert listed(hub) == [["us/model", "projector"], *quants]

    before = files_under(tmp_path)
    for answer in ("", "n\n"):
        refused = cli("rm", "us/model:q8_0", env=hub.env, input=answer, status=1)
        assert (refused.stdout.count("m-Q8_0-0000"), files_under(tmp_path)) == (3, before)
    cli("rm", "us/model:q8_0", "us/model:Q4_K_M", env=hub.env, input="y\n")
    assert len(before - files_under(tmp_path)) == (3 + 1 if WINDOWS else 3 * 2 + 1)  # links have blobs
    assert hub.open("-q", "f16", HF_HUB_OFFLINE="1") == "m-F16.gguf"
    cli("rm", "-y", "us/model", env=hub.env)
    assert listed(hub) == []
    assert next(tmp_path.rglob("notes.txt")).read_bytes() == b"another program's"


def test_list_and_remove_conversions(hub, tmp_path):
    checkpoints.write(tmp_path / "model")
    hub.files = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    own = files_under(tmp_path / "model")
    made = cli("pull", "us/model", "us/model:q8_0", tmp_path / "model", env=hub.env).stdout.split()
    kept = [["model:f16", "converted"], ["us/model", "safetensors"], ["us/model:f16", "converted"]]
    assert listed(hub) == [*kept, ["us/model:q8_0", "converted"]]
    sizes = script("print(llamapy.stored_models('us/model:f16')[0].size)", env=hub.env).stdout
    assert int(sizes) == Path(made[0]).stat().st_size
    cli("rm", "-y", "us/model:q8_0", env=hub.env)
    assert listed(hub) == kept
    shutil.rmtree(tmp_path / "home/hub")  # the conversion is still known as that repository's
    cli("rm", "-y", "us/model", env=hub.env)
    assert listed(hub) == kept[:1]
    cli("rm", "-y", "model", env=hub.env)
    assert (listed(hub), files_under(tmp_path / "model")) == ([], own)


@pytest.mark.parametrize(
    ("files", "quant", "expected"),
    [
        (["m-q4_k_m-00001-of-00002", "m-q4_k_m-00002-of-00002", "m-q4_k_m"], None, "m-q4_k_m"),
        (["m-f16", "m-Q8_0"], None, "m-Q8_0"),
        (["m-UD-Q4_K_M", "m-Q4_K_M", "m-Q8_0"], None, "m-Q4_K_M"),
        (["m-UD-Q4_K_M", "m-Q4_K_M"], "ud-q4_k_m", "m-UD-Q4_K_M"),
        (["m-UD-Q4_K_M", "m-Q8_0"], None, "m-UD-Q4_K_M"),
        (["m-f16-TQ1_0", "m-f16"], "f16", "m-f16"),
        (["m-imatrix-TQ1_0", "m-Q1_0"], "tq1_0", "m-imatrix-TQ1_0"),
        (["m-imatrix-NVFP4", "m-MXFP4"], "nvfp4", "m-imatrix-NVFP4"),
    ],
)
def test_an_exact_name_wins_and_every_file_has_one(files, quant, expected):
    files = [f"{name}.gguf" for name in files]
    assert hub_names.choose(files, quant) == [f"{expected}.gguf"]
    for model in hub_names.models_among(files):
        assert hub_names.choose(files, hub_names.short_name(model, files)) == [model]


@pytest.mark.parametrize("trouble", ["is_silent", "is_private"])
def test_a_cached_model_loads_when_the_hub_will_not_list_it(hub, path, trouble):
    hub.files = {"a/b/deep.gguf": path.read_bytes()}
    hub.open()
    setattr(hub, trouble, True)
    assert hub.open(HF_HUB_ETAG_TIMEOUT="1") == "deep.gguf"


def test_a_tokenizer_is_refused_before_the_weights_are_fetched(hub, tmp_path):
    checkpoints.write(tmp_path / "source")
    hub.files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    tokenizer = json.loads(hub.files["tokenizer.json"]) | {"normalizer": {"type": "NFKC"}}
    hub.files["tokenizer.json"] = json.dumps(tokenizer).encode()
    assert "the normalizer NFKC" in hub.refusal("us/model")
    assert "model.safetensors" not in hub.downloads


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Puts a file of "us/model" into an empty hub cache, as a download would, and returns its entry."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("LLAMAPY_CACHE", str(tmp_path / "own"))

    def put(name, data=None, commit="a", link_to=None):
        data = name.encode() if data is None else data
        folder = tmp_path / "hub/models--us--model"
        entry, blob = (
            folder / "snapshots" / (commit * 40) / name,
            folder / "blobs" / hashlib.sha256(data).hexdigest(),
        )
        for each in (entry, blob):
            each.parent.mkdir(parents=True, exist_ok=True)
        if WINDOWS:  # as the hub's client does where it cannot make links
            entry.write_bytes(data)
            return entry
        if not link_to:
            blob.write_bytes(data)
        entry.symlink_to(link_to or os.path.relpath(blob, entry.parent))
        return entry

    return put


def remove(name):
    for each in llamapy.stored_models(name):
        each.remove()


def names():
    return [each.name for each in llamapy.stored_models()]


@NO_LINKS
def test_nothing_outside_the_cache_is_deleted(cache, tmp_path):
    (mine := tmp_path / "mine/blobs").mkdir(parents=True)
    own = [mine / "m-Q4_0.gguf", mine / ("b" * 64), mine / "m-Q6_K.gguf"]
    for file in own:
        file.write_bytes(b"mine")
    links = [cache("m-Q4_0.gguf", link_to=own[0]), cache("m-Q5_0.gguf", link_to=own[1]), cache("m-Q8_0.gguf")]
    blob = links[2].resolve()
    blob.unlink()
    blob.symlink_to(own[2])
    cache("folder", link_to=mine)
    links[0].parent.with_name("c" * 40).symlink_to(mine)
    assert {file for each in llamapy.stored_models() for file in each.files} == set(links)
    remove("us/model")
    assert [file.read_bytes() for file in own] == [b"mine"] * 3
    assert not any(link.is_symlink() for link in [*links, blob])


def test_a_name_deletes_only_the_model_that_it_would_load(cache):
    for name in ("m-Q4_K_M", "m-UD-Q4_K_M", "small-Q8_0", "large-Q8_0", "m-TQ1_0", "m-NVFP4"):
        cache(f"{name}.gguf")
    with pytest.raises(ValueError, match=r"several models; name one of us/model:large-Q8_0\.gguf, "):
        remove("us/model:q8_0")
    for name in ("Q4_K_M", "Q4_K_M", "small", "tq1_0"):
        remove(f"us/model:{name}")
    assert names() == ["us/model:NVFP4", "us/model:Q8_0", "us/model:UD-Q4_K_M"]
    for name in names():
        assert len(llamapy.stored_models(name)) == 1


def test_what_other_programs_leave_is_passed_over_and_a_cut_download_is_taken(cache, tmp_path):
    checkpoints.write(tmp_path / "source")
    llamapy.pull(tmp_path / "source", progress=False)
    entry = cache("m-Q8_0.gguf")
    cache("config.json", b"")
    if not WINDOWS:
        cache("gone.gguf", link_to=tmp_path / "gone")
    (partial := entry.parents[2] / f"blobs/{'d' * 64}.1a2b3c4d.incomplete").write_bytes(b"half")
    kinds = [(each.name, each.kind) for each in llamapy.stored_models()]
    assert kinds == [("source:f16", "converted"), ("us/model", "incomplete"), ("us/model:Q8_0", "gguf")]
    remove("us/model")
    assert (names(), partial.exists()) == (["source:f16"], False)


def test_another_programs_file_causes_no_second_conversion(hub, tmp_path):
    checkpoints.write(tmp_path / "source")
    hub.files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    first, snapshot = hub.open(), next(tmp_path.glob("home/hub/*/snapshots/*"))
    (snapshot / "vocab.json").write_text("{}")
    assert hub.open() == first
    os.utime(snapshot / "config.json", (1, 1))  # as if it had been downloaded again
    assert hub.open() != first
    cli("rm", "-y", "us/model", env=hub.env)
    assert listed(hub) == []


def test_llama_cpps_from_pretrained_takes_a_pattern_and_works_offline(hub, path):
    hub.files = dict.fromkeys(["m-q4_0.gguf", "m-q8_0.gguf"], path.read_bytes())
    source = "from llamapy.llama_cpp import Llama; print(Llama.from_pretrained('us/model', path).model_path)"
    assert "Multiple files" in script(source, "*.gguf", env=hub.env, status=1).stderr and hub.downloads == []
    for offline in "01":
        assert script(source, "*q8_0.gguf", env=hub.env | {"HF_HUB_OFFLINE": offline}).stdout.endswith(
            "m-q8_0.gguf\n"
        )
    assert hub.downloads == ["m-q8_0.gguf"]


def test_adapters_come_from_the_hub_in_either_form(hub, model, adapter_paths, tmp_path):
    source = "print(llamapy.Model(path).adapter('us/model').path.name)"
    folder = checkpoints.write_peft(tmp_path / "peft", model)
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()} | {"optimizer.pt": b"x"}
    converted = script(source, model.path, env=hub.env).stdout
    assert script(source, model.path, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == converted
    assert hub.downloads == ["adapter_config.json", "adapter_model.safetensors"]
    hub.files, hub.commit = {"lora-f16.gguf": adapter_paths[0].read_bytes()}, "b" * 40
    assert script(source, model.path, env=hub.env).stdout == "lora-f16.gguf\n"
