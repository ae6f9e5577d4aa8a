"""Imports point downward only (docs/contributing.md), and the public names are the ones promised."""

import ast
import graphlib
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest
from helpers import ROOT

import llamapy

pytestmark = pytest.mark.one_engine

FRONT_ENDS = ["server", "langchain", "llama_index", "lm_eval", "llama_cpp"]
CORE = ["_util", "_safe", "_loading", "_grammar", "_reply", "_prompt", "_loop", "_api"]
MAY_IMPORT = {
    "_util": set(),
    "native": {"_util"},
    "_safe": {"_util", "native"},
    "_loading": {"_util", "_safe"},
    "_grammar": {"_util"},
    "_reply": {"_util", "_grammar"},
    "_prompt": {"_util", "_safe", "_grammar", "_reply"},
    "_loop": {"_util", "_safe", "_loading", "_grammar", "_reply"},
    "_api": {*CORE, "public"},  # the last only to annotate `Context.model`
    "__init__": {*CORE},
    "_wire": {"public", "_util"},
    "_frameworks": {"public"},
    **{name: {"public", "_util", "_frameworks", "_wire"} for name in FRONT_ENDS},
    "llama_cpp": {"public", "native", "_util", "_wire"},
    "_cli": {"public", "_util", "_wire", "server"},
    "__main__": {"_cli"},
}
FILES = sorted(file.relative_to(ROOT) for file in (ROOT / "llamapy").rglob("*.py"))
SCHEDULING = [f"scheduling/{file.stem}" for file in FILES if "scheduling" in file.parts]
NEED_NO_ENGINE = [*SCHEDULING, "step", "cache/manager", "cache/prefix_tree", "cache/slot"]


def tree_of(file):
    return ast.parse((ROOT / file).read_text("utf-8"))


def imported(file):
    for node in ast.walk(tree_of(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(file.parts[:-1]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_layers(file):
    return {[*name.split("."), "public"][1] for name in imported(file) if name.split(".")[0] == "llamapy"}


def test_imports_follow_the_layers():
    for file in FILES:
        layer = file.parts[1].removesuffix(".py")
        assert imported_layers(file) <= {layer, *MAY_IMPORT[layer]}, file


@pytest.mark.parametrize("name", NEED_NO_ENGINE)
def test_scheduling_needs_no_engine(name):
    from_safe = [each for each in imported(Path(f"llamapy/_loop/{name}.py")) if "._safe." in each]
    assert all("._safe.spans." in each for each in from_safe)


def test_the_wire_formats_need_no_http():
    packages = {name.split(".")[0] for file in FILES if "_wire" in file.parts for name in imported(file)}
    assert "pydantic" in packages and not packages & {"starlette", "uvicorn"}


def test_no_modules_of_the_api_import_each_other():
    names = {file.stem: file for file in FILES if "_api" in file.parts}
    graph = {
        name: {each.split(".")[2] for each in imported(file) if each.startswith("llamapy._api.")}
        for name, file in names.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("sequence") < order.index("context") < order.index("model")


def test_a_class_name_has_one_meaning():
    bodies = (
        tree_of(file).body for file in FILES if "llama_cpp" not in file.parts
    )  # its names are the peer's
    names = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_the_check_sees_relative_imports():
    assert {"native", "_safe"} <= imported_layers(Path("llamapy/_safe/sampler.py"))


def test_nothing_is_public_by_accident():
    found = {name for name in vars(llamapy) if not name.startswith("_")}
    assert found - {*FRONT_ENDS} == {*llamapy.__all__, "native"}
