"""What each release offered and stored still works. Each folder here was made by record.py on that commit."""

import copy
import json
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import GREEDY, ROOT, Meter, assert_close, fresh_logits, user
from serving import Server

import llamapy

from . import record

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))
WITH_MEDIA = sorted(Path(__file__).parent.glob("*/image.*.seq"))
SAVED = sorted({*Path(__file__).parent.glob("*/*.seq")} - {*WITH_MEDIA})
SERVER_FILES = sorted(Path(__file__).parent.glob("*/server.toml"))
LOGITS_AT = 92 + 4 * len(record.PROMPT)  # in format 1
# Each has its upgrade step in CHANGELOG.md.
NAMED_BREAKS = {"cd1e74f": [".names.QueueFullError.bases lost ['ContextFullError']"]}
CHANGED_DEFAULTS = ("cache_ram", "document_prefix", "draft", "kv_unified", "mmap", "n_ubatch", "query_prefix")


def breaks(old, new, where=""):
    """The ways in which a program written for `old` could fail on `new`."""
    key = where.rpartition(".")[2]
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            if name in new:
                yield from breaks(old[name], new[name], f"{where}.{name}")
            else:
                yield f"{where}.{name} is gone"
        return
    if key == "positional":
        kept = new[: len(old)] == old
    elif key == "required":
        kept = set(new) <= set(old)
    elif key in ("bases", "choices", "kinds", "methods", "fields"):
        if lost := sorted(set(old) - set(new)):
            yield f"{where} lost {lost}"
        return
    elif key in ("low", "high"):
        kept = new <= old if key == "low" else new >= old
    elif str(old).startswith("+ "):  # an argument of one or more words may become optional
        kept = new in (old, f"*{old[1:]}")
    else:
        kept = new == old
    if not kept:
        yield f"{where} was {old}, and is {new}"


@pytest.fixture(scope="module")
def surface(path):
    return record.surface(path)


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_the_public_surface_is_kept(release, surface):
    found = breaks(json.loads((release / "surface.json").read_text("utf-8")), surface)
    changed = rf"\.(defaults\.({'|'.join(CHANGED_DEFAULTS)})|({'|'.join(CHANGED_DEFAULTS)})\.default) was "
    assert [each for each in found if not re.search(changed, each)] == NAMED_BREAKS.get(release.name, [])


def test_the_changelog_names_each_changed_default():
    assert [name for name in CHANGED_DEFAULTS if name not in (ROOT / "CHANGELOG.md").read_text("utf-8")] == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda new: new["names"].pop("Usage"),
        lambda new: new["names"]["Model"]["members"].pop("n_swa"),
        lambda new: new["names"]["Usage"]["call"]["positional"].reverse(),
        lambda new: new["names"]["convert"]["call"]["required"].append("quant"),
        lambda new: new["names"]["Context"]["members"]["generate"]["defaults"].update(temperature="1"),
        lambda new: new["names"]["GenerateOptions"]["options"]["top_p"].update(high=0.5),
        lambda new: new["names"]["StateError"]["bases"].remove("Error"),
        lambda new: new["commands"]["run"].pop("-ngl"),
        lambda new: new["commands"]["server"].pop("--drain"),
        lambda new: new["server"].pop("/v1/rerank"),
        lambda new: new["server"]["/v1/completions"]["fields"].remove("echo"),
        lambda new: new["adapters"]["ChatLlamapy"]["defaults"].pop("context_options"),
    ],
)
def test_the_comparison_sees_a_break(surface, damage):
    damaged = copy.deepcopy(surface)
    damage(damaged)
    assert len(list(breaks(surface, damaged))) == 1


@pytest.mark.parametrize("file", SAVED, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_saved_sequence_opens_whole(tiny_file, file):
    architecture, route = file.stem.split(".")
    model, meter = llamapy.Model(tiny_file(architecture)), Meter()
    sequence = model.context(hooks=meter.hooks).load(file)
    assert sequence.tokens == record.PROMPT
    assert_close(sequence.logits, np.frombuffer(file.read_bytes(), "<f4", model.n_vocab, LOGITS_AT))
    # The state of the engine that wrote the file is used, and another's is recomputed.
    assert meter.take() == (0 if route == llamapy.engine().route else len(record.PROMPT))
    assert_close(sequence.feed([5]).logits, fresh_logits(model, [*record.PROMPT, 5]))


@pytest.mark.parametrize("file", WITH_MEDIA, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_saved_sequence_with_an_image_opens_whole(seeing, file):
    model, meter, data = seeing(record.PROJECTOR), Meter(), file.read_bytes()
    assert struct.unpack_from("<8sI", data) == (b"LLAMAPYS", 2)
    sequence = model.context(hooks=meter.hooks).load(file)
    assert sequence.tokens == model.chat_tokens(record.CHAT)
    is_own = file.stem.endswith(llamapy.engine().route)
    saved = np.frombuffer(data, "<f4", model.n_vocab, 92 + 4 * len(sequence))
    assert_close(sequence.logits, saved, 0.02 if is_own else 0.5)  # engines resize a picture differently
    assert meter.take() == (0 if is_own else len(sequence))
    fresh = model.context().sequence().feed(record.CHAT)
    assert_close(sequence.feed([5]).logits, fresh.feed([5]).logits)


def test_text_is_still_saved_in_format_1(context, tmp_path):
    context.sequence().feed(record.PROMPT).save(tmp_path / "new")
    new, old = (tmp_path / "new").read_bytes(), (RELEASES[0] / "llama.prefix.seq").read_bytes()
    assert struct.unpack_from("<8sI32s", new) == struct.unpack_from("<8sI32s", old)
    assert new[92:LOGITS_AT] == old[92:LOGITS_AT]


@pytest.mark.one_engine
@pytest.mark.parametrize("file", SERVER_FILES, ids=lambda file: file.parent.name)
def test_a_servers_file_means_what_it_did(file, model, tiny_file, adapter_paths, tmp_path):
    files = {
        "base": model.path,
        "bert": tiny_file("bert"),
        "acme": adapter_paths[0],
        "globex": adapter_paths[1],
    }
    for name, path in files.items():
        shutil.copy(path, tmp_path / f"{name}.gguf")
    (tmp_path / "globex.jinja").write_text("{{ messages[0].content }}{{ sign }}")
    acme, globex = map(model.adapter, adapter_paths)
    expected = {
        "acme": model.context(adapters=[acme]).generate(user("Go"), max_tokens=5, **GREEDY),
        "globex.5": model.context(adapters={globex: 0.5}).generate("Go!", max_tokens=9, **GREEDY),
        "drafted": model.context().generate("Go?", max_tokens=9, **GREEDY),
    }
    with Server("--config", shutil.copy(file, tmp_path)) as server:
        for name, reply in expected.items():
            body = {"model": name, "messages": user("Go"), "max_tokens": 9, "ignore_eos": True}
            answer = server.http.post("/v1/chat/completions", json=body).json()
            assert answer["choices"][0]["message"]["content"] == reply.text
            assert server.http.post("/v1/chat/completions", json=body | {"n": 3}).status_code == 400
        vector = (
            server.openai.embeddings.create(model="search", input="a " * 600, encoding_format="float")
            .data[0]
            .embedding
        )
    embedder = llamapy.Model(files["bert"]).embedder(pooling="cls", truncate=True)
    assert_close(vector, embedder.embed("a " * 600)[0], 1e-3)
    assert (tmp_path / "conversations/acme").is_dir()
