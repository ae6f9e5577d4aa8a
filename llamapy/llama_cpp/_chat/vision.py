"""Handlers for models that see. Each names a projector, and the model's own template makes the prompt."""

from __future__ import annotations

import re
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from ..._wire.refusal import Json
from .. import _hub
from .._llama.opened import Prompting
from ..llama_cpp import RawPointer
from .formats import FORMATS
from .handlers import TemplateHandler

if TYPE_CHECKING:
    from ..llama import Llama

_TIMEOUT = 60  # seconds


class Llava15ChatHandler(TemplateHandler):
    """A subclass can bring a template in `CHAT_FORMAT`, and a system message for chats that have none.

    Further arguments are variables of the template, but for `image_max_tokens`.
    """

    CHAT_FORMAT = ""
    DEFAULT_SYSTEM_MESSAGE: str | None = None
    mtmd_ctx = RawPointer()

    def __init__(
        self, clip_model_path: str, verbose: bool = True, use_gpu: bool = True, **kwargs: Any
    ) -> None:
        if not Path(clip_model_path).exists():
            raise ValueError(f"Clip model path does not exist: {clip_model_path}")
        super().__init__(None, fallback=FORMATS["vicuna"].template)
        self.clip_model_path, self.verbose, self.use_gpu = clip_model_path, verbose, use_gpu
        self._projector: Json = {"mmproj": Path(clip_model_path).resolve(), "mmproj_offload": bool(use_gpu)}
        if (most := kwargs.pop("image_max_tokens", None) or 0) > 0:
            self._projector["image_max_tokens"] = most
        self._variables = kwargs

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str,
        local_dir: str | None = None,
        local_dir_use_symlinks: object = "auto",
        cache_dir: str | None = None,
        **kwargs: Any,
    ) -> Self:
        return cls(_hub.download(repo_id, filename, local_dir=local_dir, cache_dir=cache_dir), **kwargs)

    def prompting(self, metadata: Mapping[str, str]) -> Prompting:
        return Prompting(self.CHAT_FORMAT or super().prompting(metadata).template, self._projector)

    def _complete(self, llama: Llama, given: Json, variables: Json) -> Any:
        messages = list(given["messages"])
        if self.DEFAULT_SYSTEM_MESSAGE and all(each["role"] != "system" for each in messages):
            messages.insert(0, {"role": "system", "content": self.DEFAULT_SYSTEM_MESSAGE})
        if getattr(self.load_image, "__func__", None) is not Llava15ChatHandler.load_image:
            messages = list(map(self._with_images_loaded, messages))
        return super()._complete(llama, given | {"messages": messages}, self._variables | variables)

    def _with_images_loaded(self, message: Json) -> Json:
        if not isinstance(message.get("content"), list):
            return message
        parts = [
            {"type": "image", "image": self.load_image(_url_in(part))} if _is_image(part) else part
            for part in message["content"]
        ]
        return message | {"content": parts}

    def load_image(self, image_url: str) -> bytes:
        """Fetch a URL. A chat calls this only if it is overridden, since a message may be a stranger's."""
        with urllib.request.urlopen(image_url, timeout=_TIMEOUT) as response:
            return bytes(response.read())

    @staticmethod
    def get_image_urls(messages: list[Any]) -> list[str]:
        lists = (each["content"] for each in messages if isinstance(each.get("content"), list))
        return [_url_in(part) for parts in lists for part in parts if _is_image(part)]

    @staticmethod
    def split_text_on_image_urls(text: str, image_urls: list[str]) -> list[tuple[str, str]]:
        urls = "|".join(map(re.escape, sorted(image_urls, key=len, reverse=True)))
        parts = re.split(f"({urls})", text) if urls else [text]
        return [("image_url" if index % 2 else "text", part) for index, part in enumerate(parts) if part]


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _url_in(part: Json) -> str:
    url: str = part["image_url"]["url"] if isinstance(part["image_url"], dict) else part["image_url"]
    return url


Llava16ChatHandler = NanoLlavaChatHandler = MoondreamChatHandler = ObsidianChatHandler = Llava15ChatHandler
Llama3VisionAlphaChatHandler = Llama3VisionAlpha = MiniCPMv26ChatHandler = Llava15ChatHandler
Qwen25VLChatHandler = Gemma4ChatHandler = MTMDChatHandler = Llava15ChatHandler

__all__ = [name for name, value in list(globals().items()) if value is Llava15ChatHandler]
