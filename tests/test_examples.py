import sys

import pytest
from helpers import ROOT, run

pytestmark = [pytest.mark.one_engine, pytest.mark.usefixtures("own_core")]

SHOWS = {
    "activations": "l_out-29",
    "fork_and_save": "Restored: Once upon a time, a llama",
    "lora": "Restored: True",
    "make_files": "q8_0.gguf",
    "many_at_once": "Tokyo",
    "replicas": "replica 1\ndevice  layers  count    MiB\nRPC1    0-30",
    "scores": "' Paris'",
    "search": "Best: Llamas live in the Andes.",
    "split": "RPC1    24-30",
    "structured": "City(name='Paris'",
    "tools": "weather {'city': 'Oslo'}",
    "two_conversations": "Rome",
    "two_gpus": "The capital of France is Paris",
}
HEAVY = ("ray_batch", "label_and_search")  # tests/heavy runs them
EXAMPLES = sorted(file for file in ROOT.glob("examples/*.py") if file.stem not in HEAVY)


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_example(request, file, path, adapter_paths):
    if needed := {"split": "rpc", "replicas": "rpc", "two_gpus": "two_gpus"}.get(file.stem):
        request.getfixturevalue(needed)
    assert SHOWS[file.stem] in run(sys.executable, file, path, adapter_paths[0]).stdout


def test_gpu_check_with_workers_for_gpus(rpc):
    options = ["--no-gpu", "--rounds", "1", "--streams", "2", "--steps", "4"]
    options += ["--cases", "layer_split", "override", "tensor_split", "threads_open_and_close", "replicas"]
    lines = run(ROOT / "scripts/gpu-check", *options, env={"PYTHON": sys.executable}).stdout
    counts = [lines.count(word) for word in ("\nok ", "\nskipped ", "of the bare loop", "shared cache")]
    assert counts == [4, 1, 7, 1]
