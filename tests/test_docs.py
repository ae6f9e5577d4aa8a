"""The manual's samples run, its links lead somewhere, and it covers the public names."""

import importlib.metadata
import os
import re
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import options_page
import pytest
from generated import drawings, local_tasks
from helpers import ROOT, run, script
from serving import Server

import llamapy

PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
RECIPES = "## Libraries that need no adapter"  # scripts/compare has those libraries, and runs what follows
SAMPLES = {
    page.name: "".join(re.findall(r"(?ms)^```python\n(.*?)^```", text.partition(RECIPES)[0]))
    for page, text in PAGES.items()
}
COMMANDS = {
    page.name: re.findall(
        r"(?m)^(?:llamapy|cat|curl|python) .*", "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", text))
    )
    for page, text in PAGES.items()
}
# In each sample, and not as flags, so that mypy can reuse its cache of the package.
LENIENT = "# mypy: allow-untyped-defs, allow-untyped-calls, allow-any-generics\n"
TYPED = """
import llamapy
from typing_extensions import assert_type

def check(context: llamapy.Context, prompt: llamapy.Prompt) -> None:
    assert_type(context.generate(prompt, schema=list[int]).parsed, list[int] | None)
    assert_type(context.stream(prompt, schema=bool).completion.parsed, bool | None)
    assert_type(context.generate(prompt).finish_reason, llamapy.FinishReason)
"""


@pytest.fixture
def folder(smol_q8, tmp_path):
    """The files that the samples name."""
    (tmp_path / "model.gguf").symlink_to(smol_q8.path)
    (tmp_path / "notes.txt").write_text("The ferry leaves at nine.\n")
    drawings.circle().resize((1024, 256)).save(tmp_path / "photo.jpg")
    (tmp_path / "tasks").mkdir()
    local_tasks.write(tmp_path / "tasks")
    return tmp_path


@pytest.mark.one_engine
@pytest.mark.parametrize("name", [name for name in SAMPLES if SAMPLES[name] or COMMANDS[name]])
def test_a_pages_samples_run_in_order(request, name, folder, monkeypatch, own_core):
    """Servers and workers get free ports in place of the page's."""
    monkeypatch.chdir(folder)
    env = {"TQDM_DISABLE": "1", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    addresses = {}

    def here(text):
        return re.sub(r"127\.0\.0\.1:\d+|http://localhost:8000", lambda found: addresses[found[0]], text)

    with ExitStack() as stack:
        for command in COMMANDS[name]:
            words = shlex.split(command.removesuffix("&"), comments=True)
            if words[:2] == ["llamapy", "server"]:
                addresses["http://localhost:8000"] = stack.enter_context(Server(*words[2:])).url
            elif words[:3] == ["llamapy", "worker", "--port"]:
                addresses[f"127.0.0.1:{words[3]}"] = request.getfixturevalue("start_worker")().address
            else:
                assert run("bash", "-o", "pipefail", "-c", here(command), env=env).stdout
        assert not SAMPLES[name] or script(here(SAMPLES[name]), env=env).stdout


@pytest.mark.one_engine
def test_the_samples_type_check(tmp_path):
    for name, code in SAMPLES.items():
        (tmp_path / f"{re.sub(r'[^A-Za-z]', '_', name)}.py").write_text(LENIENT + code, "utf-8")
    (tmp_path / "parsed.py").write_text(TYPED)
    run(sys.executable, "-m", "mypy", *tmp_path.glob("*.py"), cwd=ROOT)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = (page.parent / target).resolve() if target else page
        assert file.exists()
        assert not anchor or re.search(
            rf"(?im)^#+ {anchor.replace('-', '.')}$", re.sub("[`'.]", "", PAGES[file])
        )


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"))
    assert versions[0] == llamapy.__version__ == importlib.metadata.version("llamapy")


def test_the_options_page_is_not_stale():
    assert PAGES[ROOT / "docs/options.md"] == options_page.page()


def test_every_public_name_is_in_the_api_page(model, context):
    objects = [
        model,
        model.vocab,
        context,
        context.sequence(),
        model.embedder(),
        context.generate("a", max_tokens=1),
    ]
    names = {*llamapy.__all__, *(name for each in objects for name in dir(each) if not name.startswith("_"))}
    assert names - set(re.findall(r"\w+", PAGES[ROOT / "docs/api.md"])) == set()
