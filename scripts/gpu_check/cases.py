"""What only a GPU backend can show. `__main__.py` runs each case in its own process, since one may crash.

A case returns what it saw, and fails by raising. Usage: CASE MODEL [WORKER...]
"""

from __future__ import annotations

import importlib.util
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

import llamapy
from llamapy._loading.devices import find
from llamapy._safe.device_speed import time_product

TOLERANCE = 0.05  # of logits whose deviation is about 1. GPUs multiply in half precision.
PROMPT = list(range(100, 140))
MIB = 2**20


class NotApplicable(Exception):
    """The machine or the backend lacks what the case needs."""


@dataclass(frozen=True)
class Machine:
    path: Path
    gpus: list[str]  # two of them

    def load(self, **options: Any) -> llamapy.Model:
        options.setdefault("devices", self.gpus)
        return llamapy.Model(self.path, **options)

    def error_of(self, found: np.ndarray, tolerance: float = TOLERANCE) -> str:
        error = np.abs(found - logits(llamapy.Model(self.path, n_gpu_layers=0))).max()
        assert error < tolerance, f"the logits are {error:.4f} from the CPU's"
        return f"within {error:.4f} of the CPU"


def logits(model: llamapy.Model, **options: Any) -> np.ndarray:
    """Return the logits after a prompt and after one more token, which take different kernels."""
    with model.context(n_ctx=256, **options) as context:
        sequence = context.sequence().feed(PROMPT)
        return np.stack([sequence.logits, sequence.fork().feed([5]).logits])


def _placed(machine: Machine, layers: list[str], **options: Any) -> str:
    model = machine.load(**options)
    assert list(model.placement.layers) == layers, f"the layers are on {model.placement.layers}"
    return f"layers on {' '.join(layers)}, {machine.error_of(logits(model))}"


def default(machine: Machine) -> str:
    model = machine.load()
    assert "CPU" not in model.placement.layers
    return f"flash_attn={model.context().flash_attn}, {machine.error_of(logits(model))}"


def partial_offload(machine: Machine) -> str:
    first = machine.gpus[0]
    return _placed(machine, ["CPU"] * 5 + [first] * 3, devices=[first], n_gpu_layers=3)


def layer_split(machine: Machine) -> str:
    first, second = machine.gpus
    return _placed(machine, [first] * 6 + [second] * 2, tensor_split=[3, 1])


def main_gpu(machine: Machine) -> str:
    return _placed(machine, [machine.gpus[1]] * 8, main_gpu=1)


def override(machine: Machine) -> str:
    first = machine.gpus[0]
    return _placed(machine, [first] * 8, devices=[first], tensor_overrides={"ffn_": "CPU"})


def _split_within_layers(machine: Machine, mode: Literal["row", "tensor"]) -> str:
    try:
        model = machine.load(split_mode=mode)
    except llamapy.DeviceError as error:
        if f'split_mode="{mode}"' in str(error):
            raise NotApplicable(str(error).partition(". ")[0]) from None
        raise
    context, saved = model.context(), machine.path.with_name(f"{mode}.seq")
    prompts = [PROMPT[:8], [*PROMPT[:8], 7], *([token] * 4 for token in range(100, 110))]
    replies = context.generate_many(prompts, max_tokens=4, ignore_eos=True)
    assert [len(reply.tokens) for reply in replies] == [4] * len(prompts)
    context.sequence().feed(PROMPT).save(saved)
    assert model.context().load(saved).tokens == PROMPT
    return f"a batch, a saved sequence, {machine.error_of(logits(model))}"


def row_split(machine: Machine) -> str:
    return _split_within_layers(machine, "row")


def tensor_split(machine: Machine) -> str:
    return _split_within_layers(machine, "tensor")


def quantized_cache(machine: Machine) -> str:
    return machine.error_of(logits(machine.load(), type_k="q8_0", type_v="q8_0"), 4 * TOLERANCE)


def context_too_large(machine: Machine) -> str:
    if any(name.startswith("RPC") for name in machine.gpus):
        raise NotApplicable("a CPU worker would be granted memory that its machine lacks")
    model = machine.load()
    try:
        model.context(n_ctx=2**24)
    except llamapy.DeviceError as error:
        advice = re.search(r"up to n_ctx=\d+", str(error))
        assert advice, error
        return f"{advice[0]} would fit, and then {machine.error_of(logits(model))}"
    raise AssertionError("the context was made")


def threads_open_and_close(machine: Machine) -> str:
    model = machine.load()

    def reply(number: int) -> list[int]:
        with model.context(n_ctx=64) as context:
            return context.generate([100 + number % 4] * 4, max_tokens=4, temperature=0).tokens

    alone = list(map(reply, range(4)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(32))) == alone * 8
    return "32 replies from 8 threads equal their solo runs"


def replicas(machine: Machine) -> str:
    model = machine.load(replicas=2)
    homes = [set(each.layers) for each in model.placement.replicas]
    assert homes == [{gpu} for gpu in machine.gpus], f"the replicas are on {homes}"
    expected = logits(llamapy.Model(machine.path, n_gpu_layers=0))[0]
    with model.context(n_ctx=256) as context, ThreadPoolExecutor(8) as pool:
        prompts = [[5 + number, *PROMPT] for number in range(32)]
        busy = [context.stream(prompt, max_tokens=16, ignore_eos=True) for prompt in prompts]
        found = list(pool.map(lambda _: context.sequence().feed(PROMPT).logits, range(16)))
        assert all(sum(len(chunk.tokens) for chunk in stream) == 16 for stream in busy)
    error = np.abs(np.stack(found) - expected).max()
    assert error < TOLERANCE, f"the logits are {error:.4f} from the CPU's"
    return f"{model.placement.summary}, within {error:.4f} of the CPU"


def timing(machine: Machine) -> str:
    times = [f"{name} {1000 * time_product(find(name)):.3f} ms" for name in machine.gpus]
    return f"a product of 64 MiB takes {', '.join(times)}"


def exit_while_busy(machine: Machine) -> str:
    stream = machine.load().context().stream(PROMPT, ignore_eos=True)
    next(stream)
    threading.Thread(target=list, args=[stream], daemon=True).start()
    return "the process ends cleanly"


def save_and_load(machine: Machine) -> str:
    saved = machine.path.with_name("moved.seq")
    machine.load().context().sequence().feed(PROMPT).save(saved)
    sequence = machine.load(n_gpu_layers=4).context().load(saved)
    return (
        f"under another placement, {machine.error_of(np.stack([sequence.logits, sequence.feed([5]).logits]))}"
    )


def hooks(machine: Machine) -> str:
    seen: list[np.ndarray] = []
    for model in (machine.load(), llamapy.Model(machine.path, n_gpu_layers=0)):
        model.context(hooks={"l_out-3": lambda _name, values: seen.append(values)}).sequence().feed(PROMPT)
    on_gpu, on_cpu = seen
    assert np.abs(on_gpu - on_cpu).max() < TOLERANCE * on_cpu.std()
    return f"activations of shape {on_gpu.shape} match the CPU's"


def _use_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise NotApplicable("PyTorch is not installed")
    import torch

    if not torch.cuda.is_available():
        raise NotApplicable("PyTorch sees no GPU")
    ones = torch.ones(64, 64, device="cuda")
    assert (ones @ ones).sum().item() == 64**3


def torch_first(machine: Machine) -> str:
    _use_torch()
    found = logits(machine.load())
    _use_torch()
    return machine.error_of(found)


def torch_after(machine: Machine) -> str:
    model = machine.load()
    logits(model)
    _use_torch()
    return machine.error_of(logits(model))


def estimate(machine: Machine) -> str:
    options: dict[str, Any] = {"devices": machine.gpus, "tensor_split": [1, 1]}
    expected = llamapy.estimate(machine.path, n_ctx=8192, **options)
    found = machine.load(**options).context(n_ctx=8192).memory
    ratios = [expected[gpu].total / found[gpu].total for gpu in machine.gpus]
    assert all(0.9 < ratio < 1.1 for ratio in ratios), ratios
    return f"{ratios[0]:.2f} and {ratios[1]:.2f} of what was allocated"


def memory_returns(machine: Machine) -> str:
    def free_after_use(times: int) -> int:
        for _ in range(times):
            with machine.load() as model, model.context() as context:
                context.generate(PROMPT[:4], max_tokens=2)
        return sum(device.memory_free for device in llamapy.devices() if device.name in machine.gpus)

    before = free_after_use(1)
    lost = before - free_after_use(8)
    assert lost < machine.path.stat().st_size, f"{lost // MIB} MiB were lost"
    return f"{lost // MIB} MiB lost in 8 loads"


CASES: dict[str, Callable[[Machine], str]] = {
    case.__name__: case
    for case in (
        *(default, partial_offload, layer_split, main_gpu, override, row_split, tensor_split),
        *(quantized_cache, context_too_large, threads_open_and_close, exit_while_busy, save_and_load),
        *(hooks, torch_first, torch_after, estimate, memory_returns, replicas, timing),
    )
}


def main(name: str, path: str, *workers: str) -> None:
    for address in workers:
        llamapy.connect(address)
    gpus = [device.name for device in llamapy.devices() if device.kind in ("gpu", "igpu")]
    try:
        print(f"ok      {name}: {CASES[name](Machine(Path(path), gpus[:2]))}")
    except NotApplicable as reason:
        print(f"skipped {name}: {reason}")


if __name__ == "__main__":
    main(*sys.argv[1:])
