"""Why a request failed, in terms that each protocol can spell."""

from __future__ import annotations

import logging
import traceback
from typing import Any

import llamapy

from .._util.wording import wording_of

Json = dict[str, Any]

logger = logging.getLogger("llamapy.server")

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# Agents compact a conversation when they read these words.
_OPENAI_TOO_LONG = (
    "This model's maximum context length is {1} tokens. However, your messages resulted in {0} tokens, "
    "which exceeds the context window"
)
_ANTHROPIC_TOO_LONG = "prompt is too long: {0} tokens > {1} maximum"
_LONGEST_MESSAGE = 2000  # characters, since one may quote the request


class Refusal(Exception):
    """A failed request's status and message. It can be pickled, to cross from a model's process."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        lengths: tuple[int, int] | None = None,  # of a prompt that is too long, and of the context
    ) -> None:
        super().__init__(status, message, code, param, lengths)
        self.status, self.message, self.code, self.param = status, wording_of(message), code, param
        self.lengths = lengths

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    def for_openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        message = self._opened_with(_OPENAI_TOO_LONG)
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self._opened_with(_ANTHROPIC_TOO_LONG)}}

    def _opened_with(self, words: str) -> str:
        message = self.message[:_LONGEST_MESSAGE]
        if not self.lengths:
            return message
        return f"{words.format(*self.lengths)} ({message}; see --ctx-size and --context-shift)"


def unsupported(name: str, why: str = "") -> Refusal:
    return Refusal(400, f"{name} is not supported{f': {why}' if why else ''}", "unsupported_parameter", name)


def invalid(field: str, why: str) -> Refusal:
    return Refusal(400, f"{field:.200}: {why}", "invalid_value", field[:200])


def unavailable(message: str) -> Refusal:
    return Refusal(503, message, "model_unavailable")


def refusal_of(error: Exception, has_begun: bool = False) -> Refusal:
    """Choose the status for an error. Once a request `has_begun`, a failure is not the client's fault."""
    match error:
        case Refusal():
            return error
        case llamapy.QueueFullError():
            return Refusal(429, wording_of(error), "rate_limit_exceeded")
        case llamapy.ContextFullError():
            lengths = (error.n_tokens, error.limit) if error.n_tokens and error.limit else None
            return Refusal(400, wording_of(error), "context_length_exceeded", None, lengths)
        case llamapy.ClosedError() | llamapy.DeviceError() | llamapy.LoadError():
            return unavailable(wording_of(error))
        case llamapy.GrammarError() if has_begun:
            return Refusal(422, wording_of(error), "invalid_reply")
        case llamapy.Error() if has_begun:
            return Refusal(500, wording_of(error))
        case llamapy.Error() | ValueError() | TypeError() if not has_begun:
            return Refusal(400, wording_of(error))
    # Without its message, which could quote a prompt.
    logger.error(
        "%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return Refusal(500, f"the server failed with {type(error).__name__}")
