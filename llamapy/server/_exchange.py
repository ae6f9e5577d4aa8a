"""One request to a model, from its first byte to its last, whatever its format."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .._wire import base
from .._wire.generation import Started
from .._wire.jobs import Job
from .._wire.refusal import Refusal, refusal_of
from ._encodings import parts_of
from ._log import CLIENT_LEFT, record_of
from ._service import Service, error_response, json_response
from ._stream import EventStream

_QUICK = 2**14  # bytes of a body that take less time to read than a thread does to wake


@dataclass(frozen=True)
class Endpoint:
    """An ASGI app. Starlette's own responses would not notice a client that leaves before the first byte."""

    service: Service
    path: str
    form: type[base.WireRequest]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        record.route = self.path
        try:
            await _Exchange(self, Request(scope, receive), send).run()
        finally:
            self.service.metrics.requests.labels(self.path, record.model or "", record.status).inc()


class _Exchange:
    def __init__(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        self._service, self._form = endpoint.service, endpoint.form
        self._request, self._send, self._record = request, send, record_of(request.scope)
        self._model = ""
        self._allowed: list[str] = []
        self._headers: dict[str, str] = {}

    async def run(self) -> None:
        try:
            self._allowed = self._service.guard.check(self._request)
            async with self._service.bodies.received(self._request) as body:
                asked, job = (
                    self._read(body) if len(body) < _QUICK else await asyncio.to_thread(self._read, body)
                )
                body.clear()
                self._headers = self._service.report_ignored(asked.ignored)
                await self._while_connected(self._answer(asked, job))
        except (ClientDisconnect, OSError):
            self._record.status = CLIENT_LEFT
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # their cycles would keep the request for a long time
            await self._respond(error_response(self._request, refusal_of(error, has_begun=True)))

    def _read(self, body: bytearray) -> tuple[base.WireRequest, Job]:
        kind = self._request.headers.get("content-type", "")
        if kind.lower().startswith("multipart/"):
            files = parts_of(body, kind)
            if "request" not in files:
                raise Refusal(415, 'the body must be JSON, or a form that has JSON as its part "request"')
            asked = self._form.read(files.pop("request"))
            asked.attach(files)
        else:
            asked = self._form.read(body)
        self._model = self._record.model = self._service.find(asked.model, self._allowed)
        asked.use_store(self._service.store, self._model)
        return asked, asked.job()

    async def _while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        async def departure() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(work), asyncio.create_task(departure())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not tasks[0].cancelled():
            tasks[0].result()

    async def _answer(self, asked: base.WireRequest, job: Job) -> None:
        if writer := asked.stream_writer(self._model):
            await self._stream(writer, self._results(asked, job))
            return
        async with aclosing(self._results(asked, job)) as results:
            found = [result async for result in results]
        await self._respond(await asyncio.to_thread(lambda: json_response(asked.reply(self._model, found))))

    async def _results(self, asked: base.WireRequest, job: Job) -> AsyncGenerator[Any, None]:
        service, model = self._service, self._model
        if service.n_open[model] >= service.max_requests:
            message = f"{model} already has {service.max_requests} open requests; see --max-requests"
            raise Refusal(429, message, "rate_limit_exceeded")
        service.n_open[model] += 1
        try:
            async with aclosing(service.hosts[model].run(job)) as results:
                async for result in results:
                    service.metrics.count(model, result)
                    self._record.count(result)
                    yield result
        except Refusal as refusal:
            raise asked.in_own_words(refusal) from None
        finally:
            service.n_open[model] -= 1
            service.metrics.seconds.labels(model).observe(self._record.age)

    async def _respond(self, response: Response) -> None:
        response.headers.update(self._headers)
        await response(self._request.scope, self._request.receive, self._send)

    async def _stream(self, writer: base.ReplyWriter, results: AsyncGenerator[Any, None]) -> None:
        stream = EventStream(self._send, writer, self._headers)
        writing = asyncio.create_task(self._write(stream, writer, results))
        try:
            await stream.send_all()
        finally:
            if writing.cancel():
                self._record.status = CLIENT_LEFT
            elif refusal := writing.result():
                self._record.status, self._record.error = refusal.status, refusal.code
        if not stream.is_open and (refusal := writing.result()):
            raise refusal

    async def _write(
        self, stream: EventStream, writer: base.ReplyWriter, results: AsyncGenerator[Any, None]
    ) -> Refusal | None:
        try:
            async with aclosing(results):
                has_token = False
                async for result in results:
                    if not has_token and not isinstance(result, Started):
                        has_token, self._record.first_token = True, self._record.age
                        self._service.metrics.first_token.labels(self._model).observe(self._record.age)
                    stream.add(writer.events(result))
                    if isinstance(result, Started):
                        stream.open()
            stream.end(list(writer.end()))
        except Exception as error:
            refusal = refusal_of(error, has_begun=True)
            stream.end(writer.fail(refusal) if stream.is_open else ())
            return refusal
        return None
