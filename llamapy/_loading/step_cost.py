"""Estimates a step's time by its number of tokens, from where the weights are."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from .._safe.model import CPU, ModelHandle

_GPU_SPEED = 8  # how many times faster than a CPU it reads its weights
_CPU_MARGIN = 0.6  # steps of one token
_UPLOADS_FROM = 32  # tokens. For so many, the engine copies the CPU's weights to a GPU at every step.


@dataclass(frozen=True)
class StepCost:
    """The shares of the time of a step of one token, which add up to 1."""

    cpu: float = 1
    gpu: float = 0
    cpu_experts: float = 0
    gpu_experts: float = 0
    experts_used: float = 1  # the share of the experts that one token uses

    @classmethod
    def of(cls, model: ModelHandle) -> StepCost:
        def stated(key: str) -> int:
            value = model.metadata.get(f"{model.architecture}.{key}", "")
            return int(value) if value.isdecimal() else 0

        used = (stated("expert_used_count") or 1) / (stated("expert_count") or 1)
        experts = {name for names in model.file.experts.values() for name in names}
        times = Counter[tuple[bool, bool]]()
        for name, tensor in model.file.tensors.items():
            if device := _device_of(name, model):
                size = tensor.size * (used if name in experts else 1)
                times[device == CPU, name in experts] += round(size * (_GPU_SPEED if device == CPU else 1))
        kinds = [(True, False), (False, False), (True, True), (False, True)]
        cpu, gpu, cpu_experts, gpu_experts = (times[kind] / (times.total() or 1) for kind in kinds)
        return cls(cpu, gpu, cpu_experts, gpu_experts, used)

    @property
    def most_tokens(self) -> float:
        """The most tokens of a step for which the estimate holds."""
        return _UPLOADS_FROM - 1 if self.gpu and (self.cpu or self.cpu_experts) else math.inf

    def __call__(self, n_tokens: int) -> float:
        """Estimate a step's time, relative to a step of one token.

        A CPU multiplies several tokens in groups of four. Each token brings experts that no other uses.
        """
        if n_tokens == 1:
            return 1
        on_cpu, on_gpu = 1.4 + 0.85 * math.ceil(n_tokens / 4), 1 + 0.05 * (n_tokens - 1)
        experts = (1 - (1 - self.experts_used) ** n_tokens) / self.experts_used
        dense = self.cpu * on_cpu + self.gpu * on_gpu
        return dense + self.cpu_experts * max(experts, on_cpu) + self.gpu_experts * max(experts, on_gpu)

    def with_drafts(self, n_tokens: int) -> float:
        """Price a step that checks drafts. There is a margin for the CPU, where wrong guesses cost most."""
        return self(n_tokens) + _CPU_MARGIN * (self.cpu + self.cpu_experts)


def _device_of(name: str, model: ModelHandle) -> str | None:
    """Name the device that multiplies by a tensor, or return None if a step reads only a row or so of it."""
    devices, (kind, _, rest) = model.layer_devices, name.partition(".")
    is_output = kind == "output" or (kind == "token_embd" and "output.weight" not in model.file.tensors)
    if kind != "blk":
        return devices[-1] if is_output else None
    layer = int(rest.partition(".")[0])
    if layer >= model.n_layer:  # it is for multi-token prediction
        return None
    return model.layout.overrides[name].name if name in model.layout.overrides else devices[layer]
