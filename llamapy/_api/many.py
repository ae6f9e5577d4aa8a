"""Many requests at once: a full batch, results in input order, and a bounded number in memory."""

from __future__ import annotations

import copy
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sized
from contextlib import closing
from typing import Any, TypeVar

from .._loading.progress import bar_class
from .._loop.outputs import GenerationOutput, RequestOutput
from .._loop.replicas.router import Requests
from .._loop.results import Completion
from .._safe import process
from .._safe.threads import waiting
from .._util.errors import ClosedError, Error
from .._util.wording import worded

_I = TypeVar("_I")
_O = TypeVar("_O", bound=RequestOutput)

_AHEAD = 2  # unfinished requests per place in the batch, so that a place never stands empty
_BUFFERED = 64  # results per place that may wait behind a slow one


def in_order(
    loop: Requests,
    items: Iterable[_I],
    prepare: Callable[[_I], _O],
    past_refusals: bool = False,
    taker_of: Callable[[_I], Requests] | None = None,
) -> Generator[_O | Exception, None, None]:
    """Yield each item's finished output, or the exception with which it was refused.

    No item is read after a refused one, unless `past_refusals`. An error in `items` is raised in its turn.
    `taker_of` can choose what takes each item, among the loop's replicas.
    """
    places = loop.n_places
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()
    window: deque[_O | Exception] = deque()
    unread, n_unfinished, n_at_last_result = iter(items), 0, 0
    reading = True
    reading_error: Exception | None = None

    def submit(item: _I) -> _O | Exception:
        try:
            output = prepare(item)
            output.on_finish = finished.put
            if output.done:
                finished.put(None)
            (taker_of(item) if taker_of else loop).submit(output)
        except Exception as error:
            return error
        return output

    try:
        while reading or window:
            is_due = bool(window) and (isinstance(window[0], Exception) or window[0].done)
            # A result that is due waits for the batch to be filled, but not for a slow source to run ahead.
            room = max(2 * _AHEAD * places, n_at_last_result) if is_due else _BUFFERED * places
            if reading and n_unfinished < _AHEAD * places and len(window) < room:
                try:
                    window.append(submit(next(unread)))
                except Exception as error:
                    reading = False
                    reading_error = None if isinstance(error, StopIteration) else error
                    continue
                if isinstance(window[-1], Exception):
                    reading = past_refusals
                else:
                    n_unfinished += 1
            elif finished.empty() and is_due:
                loop.check_open()
                n_at_last_result = len(window)
                yield window.popleft()
            else:
                process.claim_compute()
                waiting.take(finished)
                n_unfinished -= 1
    finally:
        for output in window:
            if not isinstance(output, Exception):
                loop.cancel(output)
    if reading_error:
        raise reading_error


def completions(
    loop: Requests,
    items: Iterable[_I],
    prepare: Callable[[_I], GenerationOutput],
    return_exceptions: bool,
) -> Generator[Completion[Any] | Exception, None, None]:
    with closing(in_order(loop, items, prepare, return_exceptions)) as outputs:
        for index, output in enumerate(outputs):
            result = output if isinstance(output, Exception) else _completion(output)
            if isinstance(result, Exception):
                result = naming(result, f"the prompt at index {index}")
                if not return_exceptions:
                    raise result
            yield result


def _completion(output: GenerationOutput) -> Completion[Any] | Exception:
    try:
        return output.completion()
    except ClosedError:
        raise
    except Exception as error:
        return error


def naming(error: Exception, item: str) -> Exception:
    """Copy an error, and name the item that it is about. A batch's requests can share theirs."""
    if not isinstance(error, Error) and type(error) not in (ValueError, TypeError):
        return error
    named = copy.copy(error)
    named.args = (worded("{}: {}", item, error),)
    named.__cause__ = error.__cause__
    return named.with_traceback(error.__traceback__)


def with_bar(results: Generator[_I, None, None], items: object, unit: str) -> Generator[_I, None, None]:
    with closing(results):
        yield from bar_class()(results, total=len(items) if isinstance(items, Sized) else None, unit=unit)
