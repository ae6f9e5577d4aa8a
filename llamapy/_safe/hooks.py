"""Hands tensors of the forward pass to Python."""

from __future__ import annotations

import ctypes
import fnmatch
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import native
from .._util.options import text
from .threads import turns

if TYPE_CHECKING:
    from .._util.library import Pointer

Hook = Callable[[str, NDArray[Any]], object]

_DTYPES = {native.GGML_TYPE_F32: np.float32, native.GGML_TYPE_F16: np.float16, native.GGML_TYPE_I32: np.int32}


class Hooks:
    """The engine's evaluation callback. A context without hooks never calls back to Python."""

    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        if not all(map(callable, hooks.values())):
            raise TypeError("hooks must map patterns to functions")
        self._hooks = {text("a hook's pattern", pattern): hook for pattern, hook in hooks.items()}
        self._by_name: dict[bytes, list[Hook]] = {}
        self._failure: BaseException | None = None
        self.enabled = False

    def install(self, params: native.llama_context_params) -> None:
        params.cb_eval = native.ggml_backend_sched_eval_callback(self._on_tensor)

    def _on_tensor(self, pointer: Pointer[native.ggml_tensor], ask: bool, _user_data: object) -> bool:
        # ctypes would print an exception raised here, and carry on.
        try:
            tensor = pointer[0]
            if (hooks := self._by_name.get(tensor.name)) is None:
                hooks = self._by_name[tensor.name] = self._match(tensor.name.decode(errors="replace"))
            if ask:
                return self.enabled and bool(hooks) and self._failure is None
            for hook in hooks:
                values = _to_numpy(pointer)
                with turns.calling_hook():
                    hook(tensor.name.decode(), values)
        except BaseException as error:
            self._failure = error
        return not ask

    def _match(self, name: str) -> list[Hook]:
        if "(" in name:  # "Qcur-0 (reshaped)": a view of a tensor that has its own turn
            return []
        return [hook for pattern, hook in self._hooks.items() if fnmatch.fnmatchcase(name, pattern)]

    def check_patterns(self) -> None:
        """Raise `ValueError` for a pattern that matched nothing in the first evaluation."""
        names = [name.decode(errors="replace") for name in self._by_name if b"(" not in name]
        for pattern in self._hooks:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                known = dict.fromkeys(re.sub(r"-\d+$", "-*", n) for n in names if not n.startswith("node_"))
                raise ValueError(f"no tensor matches the hook {pattern!r}; this model has {', '.join(known)}")

    def take_failure(self) -> BaseException | None:
        """Return what a hook raised during the last evaluation, which went on without it."""
        failure, self._failure = self._failure, None
        return failure


def _to_numpy(pointer: Pointer[native.ggml_tensor]) -> NDArray[Any]:
    """Copy a tensor, with its axes in numpy's order, and at least two of them."""
    tensor = pointer[0]
    if tensor.type not in _DTYPES:
        kind = (native.ggml_type_name(tensor.type) or b"").decode()
        raise TypeError(f"the tensor {tensor.name.decode()} has type {kind}, which numpy lacks")
    axes = max(2, native.ggml_n_dims(pointer))
    shape, strides = tensor.ne[:axes][::-1], tensor.nb[:axes][::-1]
    if 0 in shape:
        return np.empty(shape, _DTYPES[tensor.type])
    data = ctypes.create_string_buffer(native.ggml_nbytes(pointer))
    native.ggml_backend_tensor_get(pointer, data, 0, len(data))
    return np.ascontiguousarray(np.ndarray(shape, _DTYPES[tensor.type], memoryview(data), strides=strides))
