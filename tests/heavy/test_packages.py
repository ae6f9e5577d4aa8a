"""Packages on llama-cpp-python give the same results after `llamapy.llama_cpp.install()`."""

import json
import sys

import package_programs
import pytest
from helpers import differences, run

QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@pytest.mark.parametrize("name", [each.__name__ for each in package_programs.PROGRAMS])
def test_a_package(name, smol, minilm, peer_python, hub, tmp_path):
    hub.files = {"chat.gguf": smol.path.read_bytes(), "embedding.gguf": minilm.path.read_bytes()}
    peers = run(peer_python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))").stdout.strip()

    def result(binding):
        (home := tmp_path / str(binding == "llamapy")).mkdir()
        words = sys.executable, package_programs.__file__, name, binding, smol.path, minilm.path
        output = run(*words, env=hub.env | QUIET | {"HOME": str(home)}, cwd=home).stdout
        return json.loads(output.splitlines()[-1])

    expected = result(peers)
    print(str(expected)[:600])
    assert differences(result("llamapy"), expected) == []
