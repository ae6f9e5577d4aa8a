"""A folder of safetensors with its JSON files."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..._util.errors import LoadError
from ..._util.files import missing
from ..._util.wording import worded
from .advice import advice_for, advice_on_weights

Array = NDArray[np.float32]

# The files that a conversion reads, by their paths in the folder.
CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|modules)\.json|\d+_\w+/config\.json"
    r"|(preprocessor_config|chat_template|sentence_bert_config|config_sentence_transformers)\.json"
    r"|(additional_chat_templates/[^/]+|chat_template)\.jinja|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_INDEX = "model.safetensors.index.json"
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")


@dataclass(frozen=True)
class Weight:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], Array]

    def then(self, change: Callable[[Array], Array]) -> Weight:
        return Weight(self.shape, lambda: change(self.read()))


class Checkpoint:
    config_name, weights_name = "config.json", "model.safetensors"

    def __init__(self, folder: Path) -> None:
        if not folder.exists():
            raise missing(folder, "folder")
        self.folder = folder
        if not (folder / self.config_name).is_file():
            raise LoadError(f"{folder} is not a checkpoint: it has no {self.config_name}")
        self.config: dict[str, Any] = self.json(self.config_name)

    def files(self) -> list[Path]:
        """List everything that a conversion may read, and none of what other programs keep beside it."""
        with self.reading():
            shards = {Path(name).name for name in self.json(_INDEX).get("weight_map", {}).values()}
        found = {
            file.relative_to(self.folder).as_posix(): file
            for pattern in ("*", "*/*")
            for file in self.folder.glob(pattern)
        }
        needed = (file for name, file in found.items() if name in shards or CHECKPOINT_FILE.fullmatch(name))
        return sorted(file for file in needed if file.is_file())

    def stamps(self) -> list[tuple[str, int, int]]:
        """List the files' sizes and times, which change when any of them does."""
        return [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in self.files()]

    def json(self, name: str) -> Any:
        """Return the file's content, or an empty dict if there is no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise LoadError(f"cannot convert {self.label}: {name} is not valid JSON: {error}") from None

    @property
    def label(self) -> str:
        """The folder, or the repository that it was downloaded from."""
        found = _SNAPSHOT.search(self.folder.as_posix())
        return found[1].replace("--", "/") if found else str(self.folder)

    def refuse(self, what: str, advice: str | None = None) -> NoReturn:
        advice = advice or advice_for(self.config)
        raise LoadError(
            worded("cannot convert {} exactly: llamapy does not handle {}. {}", self.label, what, advice)
        )

    def require(self, settings: Mapping[str, Any], where: str, **allowed: tuple[Any, ...]) -> None:
        """Refuse any of these settings that is stated, and is not one of its allowed values."""
        for key, values in allowed.items():
            if settings.get(key) is not None and settings[key] not in values:
                self.refuse(f"{key}={settings[key]!r} in {where}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report files that lack a field, or have one of the wrong form, as a `LoadError`."""
        try:
            yield
        except KeyError as error:
            raise LoadError(f"cannot convert {self.label}: its files lack the field {error}") from error
        except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, re.error) as error:
            raise LoadError(f"cannot convert {self.label}: its files are malformed: {error}") from error

    def weights(self) -> dict[str, Weight]:
        if "quantization_config" in self.config:
            self.refuse("a checkpoint that is already quantized (quantization_config)")
        index = self.json(f"{self.weights_name}.index.json")
        if not index and not (self.folder / self.weights_name).is_file():
            self.refuse_other_weights(file.name for file in self.folder.glob("*"))
        found = {}
        for name in sorted(set(index["weight_map"].values())) if index else [self.weights_name]:
            path = self.folder / Path(name).name
            if not path.is_file():
                raise missing(path, "shard")
            try:
                with safe_open(path, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118 - not a dict
                        info = file.get_slice(key)
                        if info.get_dtype() not in ("F32", "F16", "BF16") and not key.endswith(
                            "position_ids"
                        ):
                            self.refuse(f"the type {info.get_dtype()} of {key}")
                        found[key] = Weight(tuple(info.get_shape()), partial(_read, path, key))
            except SafetensorError as error:
                raise LoadError(f"cannot convert {path}: it is truncated or damaged: {error}") from None
        return found

    def refuse_other_weights(self, files: Iterable[str]) -> NoReturn:
        self.refuse(f"weights that are not in {self.weights_name} or its shards", advice_on_weights(files))

    def rename(
        self, weights: Mapping[str, Weight], new_name: Callable[[str], str | None]
    ) -> dict[str, Weight]:
        """Give each tensor its GGUF name, refusing one that has none."""
        renamed = {}
        for key, weight in weights.items():
            stem, _, suffix = key.rpartition(".")
            name = new_name(stem)
            if name is None or suffix not in ("weight", "bias"):
                self.refuse(f"the tensor {key}")
            renamed[f"{name}.{suffix}"] = weight
        return renamed


def _read(path: Path, key: str) -> Array:
    import ml_dtypes  # noqa: F401 - slow to import. It teaches numpy the bfloat16 that safetensors asks for.

    with safe_open(path, "numpy") as file:
        return np.asarray(file.get_tensor(key), np.float32)
