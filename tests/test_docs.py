"""The manual's samples run, its links lead somewhere, and it covers the public names."""

import re
import sys

import options_page
import pytest
from helpers import ROOT, run, script

import llamapy

PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SAMPLES = {
    page.name: "".join(re.findall(r"(?ms)^```python\n(.*?)^```", text)) for page, text in PAGES.items()
}
TYPED = """
import llamapy
from typing_extensions import assert_type

def check(context: llamapy.Context, prompt: llamapy.Prompt) -> None:
    assert_type(context.generate(prompt, schema=list[int]).parsed, list[int] | None)
    assert_type(context.stream(prompt, schema=bool).completion.parsed, bool | None)
    assert_type(context.generate(prompt).finish_reason, llamapy.FinishReason)
"""


@pytest.mark.parametrize("name", [name for name, code in SAMPLES.items() if code])
def test_a_pages_samples_run_in_order(request, name, smol_q8, tmp_path):
    (tmp_path / "model.gguf").symlink_to(smol_q8.path)
    code = SAMPLES[name]
    for address in sorted(set(re.findall(r"127\.0\.0\.1:\d+", code))):
        code = code.replace(address, request.getfixturevalue("start_worker")().address)
    assert script(code, cwd=tmp_path, env={"TQDM_DISABLE": "1"}).stdout


@pytest.mark.one_engine
def test_the_samples_type_check(tmp_path):
    for name, code in SAMPLES.items():
        (tmp_path / f"{re.sub(r'[^A-Za-z]', '_', name)}.py").write_text(code, "utf-8")
    (tmp_path / "parsed.py").write_text(TYPED)
    options = ["--check-untyped-defs", "--config-file=", f"--cache-dir={ROOT / '.mypy_cache/samples'}"]
    run(sys.executable, "-m", "mypy", *options, *tmp_path.glob("*.py"), cwd=ROOT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = (page.parent / target).resolve() if target else page
        assert file.exists()
        assert not anchor or re.search(rf"(?im)^#+ {anchor.replace('-', '.')}$", PAGES[file])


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
