"""Converts a PEFT LoRA adapter for the base model in a GGUF file: exactly, or not at all."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import gguf
import numpy as np
from numpy.typing import NDArray

from ..._safe import lora_targets
from ..._safe.gguf_file import GgufFile, Tensor
from ..._util.errors import LoadError
from .checkpoint import Array, Checkpoint, Weight
from .llama import interleave

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
VERSION = 2  # part of a cached conversion's name

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were saved whole",
    "lora_bias": "a bias in the adapter",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "adapted parameters, such as experts",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "routing among adapters",
}
_KEEPS_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")  # ways to initialize an adapter
_BASE_LAYER = re.compile(r"base_model\.model\.(?P<module>.+)\.base_layer\.weight")
_ROWS_AT_ONCE = 4096
_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<half>[AB])(\.weight)?"
)
_WRAPPERS = re.compile(r"(language_model|text_model)\.(model\.)?")


class PeftFolder(Checkpoint):
    config_name, weights_name = CONFIG, WEIGHTS

    def files(self) -> list[Path]:
        return [file for name in (CONFIG, WEIGHTS) if (file := self.folder / name).is_file()]

    def refuse(self, what: str, advice: str | None = None) -> NoReturn:
        advice = advice or "Merge it into its base with PEFT, and convert that."
        raise LoadError(
            f"cannot use the adapter {self.label} exactly: llamapy does not handle {what}. {advice}"
        )

    def check_settings(self) -> None:
        """Refuse what can be without the weights, so that a download can stop here."""
        with self.reading():
            if "peft_type" not in self.config and self.config.keys() & {"lora_parameters", "fine_tune_type"}:
                self.refuse(
                    "the adapters of mlx-lm", "Merge it into its base with mlx_lm.fuse, and convert that."
                )
            self.require(self.config, CONFIG, peft_type=("LORA",), bias=("none",))
            for key, value in self.config.items():
                if value and (key in _UNSUPPORTED or (key.startswith("use_") and key != "use_rslora")):
                    self.refuse(f"{_UNSUPPORTED.get(key, 'this variant of LoRA')} ({key})")
            start = self.config.get("init_lora_weights")
            if (start.lower() if isinstance(start, str) else start) not in _KEEPS_THE_BASE:
                self.refuse(f"an adapter that may have changed its base (init_lora_weights={start!r})")

    def base_layers(self) -> dict[str, Weight]:
        """List the base's own weights, by module. PEFT saves them beside an adapted embedding or output."""
        found = {_BASE_LAYER.fullmatch(key): weight for key, weight in self.weights().items()}
        return {match["module"]: weight for match, weight in found.items() if match}

    def scale(self, module: str, rank: int) -> float:
        """Return a module's scale. A pattern matches the end of its name, from a dot."""
        patterns = self.config.get("alpha_pattern") or {}
        matching = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matching, self.config.get("lora_alpha", 8))
        return float(alpha) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)


class _Base:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, str(file.metadata.get("general.architecture"))
        self.n_layer = self._number("block_count") - self._number("nextn_predict_layers")
        self.n_layer_with_kv = self.n_layer - self._number("attention.shared_kv_layers")
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        if self.architecture not in kinds:
            raise LoadError(f"the gguf package has no tensor names for {self.architecture}; upgrade it")
        # With room for more layers, so that those of a larger base are known for what they are.
        self._names = gguf.get_tensor_name_map(kinds[self.architecture], 2 * self.n_layer + 8)

    def _number(self, key: str) -> int:
        return int(self.file.metadata.get(f"{self.architecture}.{key}", 0))

    def name_of(self, module: str) -> str | None:
        bare = _WRAPPERS.sub("", module)
        names = map(self._names.get_name, (module, bare, f"model.{bare}"))
        return next((f"{name}.weight" for name in names if name), None)

    def n_interleaved_heads(self, role: str, n_rows: int) -> int | None:
        if self.architecture not in lora_targets.INTERLEAVED or role not in ("attn_q", "attn_k"):
            return None
        size = self._number("attention.key_length") or self._number("embedding_length") // self._number(
            "attention.head_count"
        )
        return n_rows // size

    def borrows_kv(self, name: str) -> bool:
        """Tell whether a tensor is the keys' or the values' of a layer that uses an earlier layer's."""
        match = re.fullmatch(r"blk\.(\d+)\.attn_[kv]\.weight", name)
        return match is not None and self.n_layer_with_kv <= int(match[1]) < self.n_layer

    def value_order(self, role: str, size: int) -> NDArray[np.intp] | None:
        """Return the order of the channels in a tensor of Qwen3.5's linear attention.

        Its heads of values come last, grouped by their head of keys. A GGUF file has one of each
        group in turn.
        """
        if self.architecture not in lora_targets.TILED or role not in lora_targets.TILED_ROLES:
            return None
        n_groups, n_heads = self._number("ssm.group_count"), self._number("ssm.time_step_rank")
        n_values = n_heads if role in ("ssm_alpha", "ssm_beta") else self._number("ssm.inner_size")
        values = np.arange(size - n_values, size).reshape(n_groups, n_heads // n_groups, -1)
        return np.concatenate([np.arange(size - n_values), values.swapaxes(0, 1).ravel()])


def describer(base: GgufFile) -> Callable[[Checkpoint, gguf.GGUFWriter], dict[str, Weight]]:
    return partial(_describe, _Base(base))


def _describe(base: _Base, folder: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Weight]:
    assert isinstance(folder, PeftFolder)
    folder.check_settings()
    if not lora_targets.is_known(base.architecture):
        folder.refuse(f"{base.architecture} models, whose GGUF tensors may not be as they were trained")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # no scaling, since each module's is in its weights
    if stated := folder.config.get("base_model_name_or_path"):
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, str(stated))
    tensors = {}
    for module, (is_embedding, down, up) in _pairs(folder).items():
        name = base.name_of(module)
        if name is None and not up.read().any():  # such as a vision tower's, which text never moved
            continue
        if name and base.borrows_kv(name):
            continue
        if name is None or lora_targets.is_rewritten(base.architecture, role := name.split(".")[-2]):
            folder.refuse(f"{module}, which is no one tensor of a {base.architecture} GGUF file")
        if lora_targets.is_ignored(base.architecture, role):
            folder.refuse(f"{module}, where llama.cpp applies no adapter to a {base.architecture} model")
        if (is_embedding or role == "output") and "output.weight" not in base.file.tensors:
            folder.refuse(f"{module}, since this base has one tensor for its embeddings and its output")
        (rank, n_in), n_out = down.shape, up.shape[0]
        _check_shape(folder, base, module, name, (n_in, n_out) if is_embedding else (n_out, n_in))
        if heads := base.n_interleaved_heads(role, n_out):
            up = up.then(partial(interleave, heads=heads))
        if (order := base.value_order(role, n_in if role == "ssm_out" else n_out)) is not None:
            if role == "ssm_out":
                down = down.then(partial(np.take, indices=order, axis=1))
            else:
                up = up.then(partial(np.take, indices=order, axis=0))
        tensors[f"{name}.lora_a"] = _transposed(down) if is_embedding else down
        tensors[f"{name}.lora_b"] = _scaled(up, folder.scale(module, rank))
    if not tensors:
        raise LoadError(f"the adapter {folder.folder} changes nothing in the language model")
    _check_layers(folder, base, list(tensors))
    for module, saved in folder.base_layers().items():
        tensor = base.file.tensors.get(base.name_of(module) or "")
        if not tensor or tensor.shape != saved.shape or not _is_rounding_of(tensor, saved.read()):
            folder.refuse(f"{module}.base_layer.weight, which is not the base's, as after adding tokens")
    return tensors


def _is_rounding_of(tensor: Tensor, saved: Array) -> bool:
    """Tell whether each row of a tensor is the saved one, to within what its type can hold."""
    kind, rows = gguf.GGMLQuantizationType(tensor.type), tensor.rows()
    # About three times a row's usual error, which halves with each bit. Either side may have been bfloat16.
    tolerance = max(0.005, 6 / 2 ** (8 * tensor.size / saved.size))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        exact = saved[start : start + _ROWS_AT_ONCE]
        error = np.linalg.norm(gguf.dequantize(rows[start : start + _ROWS_AT_ONCE], kind) - exact, axis=1)
        if not (error <= tolerance * np.linalg.norm(exact, axis=1) + 1e-5).all():
            return False
    return True


def _transposed(weight: Weight) -> Weight:
    return Weight(weight.shape[::-1], lambda: weight.read().T)


def _scaled(weight: Weight, scale: float) -> Weight:
    return weight.then(lambda values: values * scale)


def _pairs(folder: PeftFolder) -> dict[str, tuple[bool, Weight, Weight]]:
    """List each module's matrices, down to the rank and up from it, and whether it is an embedding."""
    halves: defaultdict[tuple[str, bool], dict[str, Weight]] = defaultdict(dict)
    for key, weight in folder.weights().items():
        if (match := _KEY.fullmatch(key)) and len(weight.shape) == 2:
            halves[match["module"], bool(match["embedding"])][match["half"]] = weight
        elif not _BASE_LAYER.fullmatch(key):
            folder.refuse(f"the tensor {key}")
    for (module, _), pair in halves.items():
        if len(pair) != 2 or not 0 < pair["A"].shape[0] == pair["B"].shape[1]:
            raise LoadError(
                f"the adapter {folder.folder} is damaged: the two matrices of {module} do not fit"
            )
    return {module: (is_embedding, pair["A"], pair["B"]) for (module, is_embedding), pair in halves.items()}


def _another_base(folder: PeftFolder, base: _Base, difference: str) -> LoadError:
    stated = folder.config.get("base_model_name_or_path") or "another model"
    return LoadError(
        f"the adapter {folder.folder} is for {stated}, and not for {base.file.paths[0].name}: {difference}"
    )


def _check_shape(folder: PeftFolder, base: _Base, module: str, name: str, shape: tuple[int, int]) -> None:
    found = base.file.tensors.get(name)
    if not found:
        raise _another_base(folder, base, f"this model has no {name} for {module}")
    if found.shape != shape:
        raise _another_base(folder, base, f"{module} is {shape}, but {name} is {found.shape}")


def _check_layers(folder: PeftFolder, base: _Base, names: list[str]) -> None:
    """Refuse an adapter with too few layers.

    An adapter for all layers that stops short of the last is for a shallower model of this width.
    """
    config, targets = folder.config, folder.config.get("target_modules")
    is_for_all = isinstance(targets, list) and not any(re.search(r"(^|\.)\d+\.", each) for each in targets)
    if not is_for_all or config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return
    for role in {name.split(".")[2] for name in names if name.startswith("blk.")}:
        depth = base.n_layer_with_kv if role in ("attn_k", "attn_v") else base.n_layer
        last = f"blk.{depth - 1}.{role}.weight"
        if last in base.file.tensors and f"{last}.lora_a" not in names:
            raise _another_base(folder, base, f"it has fewer than this model's {base.n_layer} layers")
