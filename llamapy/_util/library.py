"""Loads the shim and the engine on first use, checks them, and binds the mirror's functions."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from .errors import Error, LoadError

if TYPE_CHECKING:
    from _ctypes import CFuncPtr, _CArgObject, _CData
    from typing import TypeAlias

    _T = TypeVar("_T", bound=_CData)
    Pointer: TypeAlias = ctypes._Pointer[_T]
    In: TypeAlias = ctypes._Pointer[_T] | ctypes.Array[_T] | _CArgObject | _T | None
    Address: TypeAlias = _CData | _CArgObject | int | None
    Callback: TypeAlias = CFuncPtr

_F = TypeVar("_F", bound=Callable[..., Any])

_SHIM = {"win32": "libllamapy.dll", "darwin": "libllamapy.dylib"}.get(sys.platform, "libllamapy.so")
_LEVELS = {1: logging.DEBUG, 2: logging.INFO, 3: logging.WARNING, 4: logging.ERROR}  # by ggml_log_level

_logger = logging.getLogger("llamapy.engine")
_loading = threading.RLock()
_loaded: Library | None = None


class Line(NamedTuple):
    """A line of the engine's log, with its `logging` level."""

    level: int
    text: str


class _Captures(threading.local):
    """The lists that collect what the engine logs during this thread's calls."""

    def __init__(self) -> None:
        self.stack: list[list[Line]] = []


captures = _Captures()


class Library:
    """The loaded shim, and what the build recorded about its engine."""

    def __init__(self) -> None:
        folders = (Path(folder, "_lib") for folder in sys.modules["llamapy"].__path__)
        folder = next((folder for folder in folders if (folder / _SHIM).exists()), None)
        if folder is None:
            raise LoadError("llamapy has not been built: run `pip install .` in its folder")
        built = (folder / "engine.txt").read_text("utf-8").splitlines()
        self.route, prefix, digest, unasked, *toolkits = built
        self.prefix = folder / prefix
        problems = folder / "gpu-problems.txt"
        self.gpu_problems = problems.read_text("utf-8", "replace").splitlines() if problems.exists() else []
        try:
            if sys.platform == "win32":
                for each in dll_folders(self.prefix, toolkits, os.environ):
                    os.add_dll_directory(str(each))
            # These entry points return at once, so they keep the interpreter's lock.
            self._shim = ctypes.PyDLL(str(folder / _SHIM))
        except OSError as error:
            raise LoadError(f"cannot load the engine in {self.prefix}: {error}. Reinstall llamapy.") from None
        self.is_unasked_fallback = bool(unasked)
        for name in ("engine_path", "ggml_paths", "layout", "take_failure", "take_log"):
            getattr(self._shim, f"llamapy_{name}").restype = ctypes.c_char_p
        self._shim.llamapy_guarded.restype = ctypes.c_void_p
        self._shim.llamapy_pending.restype = ctypes.c_bool
        self._pending = self._shim.llamapy_pending

        self.path = Path(os.fsdecode(self._shim.llamapy_engine_path())).resolve()
        self._check_engine(digest)
        self._check_ggml()
        check_layout(self._shim.llamapy_layout().decode(), vars(sys.modules["llamapy.native"]))
        self._shim.llamapy_install_handlers()

    def _check_engine(self, digest: str) -> None:
        # A bundled engine is known by its place, because tools that repair wheels rewrite its bytes.
        if digest:
            same = hashlib.sha256(self.path.read_bytes()).hexdigest() == digest
        else:
            same = self.path.is_relative_to(self.prefix.resolve())
        if not same:
            raise LoadError(
                f"{self.path} is not the llama.cpp that llamapy was built against. If the engine in "
                f"{self.prefix} has changed, reinstall llamapy. If another package has loaded its own, "
                "use the two in separate processes."
            )

    def _check_ggml(self) -> None:
        """Refuse a ggml from elsewhere. The system's loader takes any library of the right name."""
        for name in os.fsdecode(self._shim.llamapy_ggml_paths()).splitlines():
            path = Path(name)
            if not path.is_relative_to(self.prefix) and not path.resolve().is_relative_to(
                self.prefix.resolve()
            ):
                raise LoadError(
                    f"{path} was loaded in place of the one in {self.prefix}. Take its folder out of the "
                    "library path or, if another package has loaded it, use the two in separate processes."
                )

    def bind(self, name: str, result: Any, arguments: tuple[Any, ...]) -> Any:
        address = self._shim.llamapy_guarded(name.encode())
        if not address:
            raise Error(f"the engine in {self.prefix} declares {name} but does not export it")
        bound = ctypes.CFUNCTYPE(result, *arguments)(address)
        bound.errcheck = self._after_call
        return bound

    def _after_call(self, result: Any, *_call: Any) -> Any:
        if self._pending():
            del _call  # a traceback would keep the arguments, and so their memory, alive
            failure = self._shim.llamapy_take_failure()
            self.forward_log()
            if failure is not None:
                raise Error(f"llama.cpp: {failure.decode(errors='replace').strip()}")
        return result

    def forward_log(self) -> None:
        """Hand the lines collected so far to `logging`, and to this thread's `captures`."""
        level, lines = ctypes.c_int(), []
        while (text := self._shim.llamapy_take_log(ctypes.byref(level))) is not None:
            lines.append(Line(_LEVELS.get(level.value, logging.INFO), text.decode(errors="replace").rstrip()))
        for capture in captures.stack:
            capture.extend(lines)
        for line in lines:
            _logger.log(line.level, "%s", line.text)

    def wait_for_calls(self, seconds: float) -> None:
        """Wait until no thread is inside the engine. This releases the GIL, which callbacks need."""
        ctypes.CFUNCTYPE(None, ctypes.c_double)(("llamapy_wait_for_calls", self._shim))(seconds)


def dll_folders(prefix: Path, toolkits: Iterable[str], environment: Mapping[str, str]) -> list[Path]:
    """List the folders of the GPU toolkits.

    Python does not search PATH for a DLL's dependencies, so the GPU toolkits' folders must be named.
    """
    roots = [Path(environment[name]) for name in ("CUDA_PATH", "HIP_PATH") if environment.get(name)]
    folders = [prefix / "bin", *map(Path, filter(None, toolkits)), *(root / "bin" for root in roots)]
    return [each for folder in folders for each in (folder, folder / "x64") if each.is_dir()]  # as in CUDA 13


def check_layout(report: str, mirror: dict[str, Any]) -> None:
    """Raise `LoadError` unless ctypes puts every field where the shim's compiler did."""
    for line in report.splitlines():
        name, offset, size = line.split()
        struct_name, _, field_name = name.partition(".")
        struct = mirror.get(f"struct_{struct_name}", mirror.get(struct_name))
        if struct is not None and not field_name:
            ours = (0, ctypes.sizeof(struct))
        elif field := getattr(struct, field_name, None) or getattr(struct, f"{field_name}_", None):
            ours = (field.offset, field.size)
        else:
            ours = None
        if ours != (int(offset), int(size)):
            raise LoadError(
                f"llamapy.native does not match the engine: {name} has offset and size ({offset}, {size}) "
                f"in C, but {ours} in Python. Reinstall llamapy."
            )


def load() -> Library:
    """Return the library, loading it if need be. Raises `LoadError`."""
    global _loaded
    if _loaded is None:
        with _loading:
            _loaded = _loaded or Library()
    return _loaded


def loaded() -> Library | None:
    return _loaded


def function(result: Any, *arguments: Any) -> Callable[[_F], _F]:
    """Turn a stub of the mirror into a function that binds itself on its first call."""

    def decorate(stub: _F) -> _F:
        bound = None

        @functools.wraps(stub)
        def first_call(*values: Any) -> Any:
            nonlocal bound
            if bound is None:
                bound = stub.__globals__[stub.__name__] = load().bind(stub.__name__, result, arguments)
            try:
                return bound(*values)
            finally:
                del values

        return cast("_F", first_call)

    return decorate
