"""Chat handlers and formats, under the names that programs import."""

from typing import Any

from ._chat import vision
from ._chat.conversions import (  # noqa: F401 - handlers of libraries call these
    _convert_completion_to_chat,
    _convert_completion_to_chat_function,
    _convert_text_completion_chunks_to_chat,
    _convert_text_completion_logprobs_to_chat,
    _convert_text_completion_to_chat,
    _grammar_for_json,
    _grammar_for_json_schema,
    _grammar_for_response_format,
)
from ._chat.formats import *  # noqa: F403
from ._chat.formatters import *  # noqa: F403
from ._chat.handlers import *  # noqa: F403
from ._chat.registry import *  # noqa: F403
from ._chat.vision import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Give the handler of any family, such as those that only forks have. Each just names a projector."""
    if not name.endswith("ChatHandler"):
        raise AttributeError(f"llamapy.llama_cpp.llama_chat_format has no {name}")
    return globals().setdefault(name, type(name, (vision.MTMDChatHandler,), {"__module__": __name__}))
