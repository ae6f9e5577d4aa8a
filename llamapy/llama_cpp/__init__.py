"""llama-cpp-python's API, on llamapy. See docs/from-llama-cpp-python.md."""

import sys as _sys
from typing import Any as _Any

from . import _imports, llama_cpp
from . import llama_chat_format as llama_chat_format
from . import llama_speculative as llama_speculative
from . import llama_tokenizer as llama_tokenizer
from ._logger import set_verbose as set_verbose
from ._utils import suppress_stdout_stderr as suppress_stdout_stderr
from .llama import *  # noqa: F403
from .llama_cache import *  # noqa: F403
from .llama_cpp import *  # noqa: F403
from .llama_grammar import *  # noqa: F403
from .llama_types import *  # noqa: F403

__version__ = _imports.VERSION


def install() -> None:
    """Make `import llama_cpp` find this package, in this process.

    Raises `ImportError` if that is too late.
    """
    ours = _sys.modules[__name__]
    if _sys.modules.get("llama_cpp", ours) is not ours:
        raise ImportError(
            "llama-cpp-python is already loaded; call install() before anything imports llama_cpp"
        )
    for name, module in list(_sys.modules.items()):
        if f"{name}.".startswith(f"{__name__}."):
            _sys.modules[name.removeprefix("llamapy.")] = module
    if _imports.FINDER not in _sys.meta_path:
        _sys.meta_path.insert(0, _imports.FINDER)


def __getattr__(name: str) -> _Any:
    if name in _imports.REFUSED_MODULES:
        raise AttributeError(_imports.refusal(name))
    return llama_cpp.__getattr__(name)
