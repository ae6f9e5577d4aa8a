"""One careless client can neither stall the others nor take the memory, and a frozen process is replaced."""

import pickle
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import httpx
import psutil
import pytest
from benchmark.careless import careless_clients, connect, request_of
from helpers import noise, shown, wait_until, windows_lacks
from serving import Server

from llamapy._prompt.media.projection import Projection
from llamapy._wire.generation import Generate
from llamapy._wire.jobs import ServedModel
from llamapy.server._child import LENGTH
from llamapy.server._sender import Sender

pytestmark = pytest.mark.one_engine

HI = {"prompt": "hi", "max_tokens": 2}


def resident_mib(server):
    return (
        sum(each.memory_info().rss for each in [psutil.Process(server.process.pid), *server.children]) / 2**20
    )


def hurried(**constants):
    """A prelude for a server whose timeouts are shorter."""
    names = {name: name.split("__") for name in constants}
    return "".join(f"import llamapy.server.{m} as m; m.{n} = {constants[k]}\n" for k, (m, n) in names.items())


def test_a_soak_of_good_and_careless_clients(tiny_file):
    with Server(tiny_file(n_ctx=2**14), "--preload") as server:
        before, peak, statuses = resident_mib(server), 0, []
        with careless_clients(server.url, pause=0.05):
            # The stalled readers are cut off, and the huge bodies have come and gone many times.
            while server.log.count("error=slow_reader") < 2 or server.log.count("status=400") < 10:
                statuses.append(server.http.post("/v1/completions", json=HI).status_code)
                assert server.http.get("/health", timeout=20).json()["status"] == "ok"
                peak = max(peak, resident_mib(server))
                assert len(statuses) < 20_000
        print(f"{len(statuses)} good requests, and {peak - before:.0f} MiB more at the peak")
        assert 200 in statuses and set(statuses) <= {200, 429}
        assert peak - before < 1024
        server.wait_until_at_rest()


async def test_a_backlog_of_chunks_is_passed_on_in_small_pieces(context):
    """However far a model has run ahead, a client that does not read is noticed after a few of them."""
    options = {"max_tokens": 400, "ignore_eos": True, "logprobs": 1}
    served, sizes = ServedModel(context.model, lambda: context, None), []
    async for result in served.run(Generate(["a"], options, streaming=True)):
        context._loop.join()  # as if this thread were much slower than the model's
        sizes += [len(piece.tokens) for piece in result] if isinstance(result, list) else []
    assert (sum(sizes), max(sizes)) == (400, 64) and result[0].ending


def test_the_huge_jobs_of_clients_that_left_do_not_pile_up():
    """However fast they come, the process gets another only when it has let go of the last."""
    sender, huge = Sender(), bytes(2**21)
    with sender.open() as end, ThreadPoolExecutor(1) as reader:

        def received():
            (size,) = LENGTH.unpack(end.read(LENGTH.size))
            return pickle.loads(end.read(size))

        sender.send(1, huge)
        assert received() == (1, huge)
        sender.send(1, None)
        sender.send(2, huge)
        assert received() == (1, None)
        following = reader.submit(received)
        assert wait([following], 0.2).not_done
        sender.send(3, "ordinary")
        assert following.result() == (3, "ordinary")
        sender.note_ended(1)
        assert received() == (2, huge)
        sender.close()


def test_bodies_are_bounded_together(path):
    body = request_of({"prompt": "x" * 900_000})
    with Server(path, "--max-requests", "2", "--max-body", "1000000") as server, ExitStack() as stack:
        senders = [stack.enter_context(connect(server.url)) for _ in range(8)]
        for each in senders:
            each.sendall(body[:-1])
        wait_until(lambda: server.log.count("status=429") >= 5)
        assert server.http.post("/v1/completions", json=HI).status_code == 200
        stack.close()
        wait_until(lambda: server.log.count("/v1/completions") == 9)
        assert server.http.post("/v1/completions", json={"prompt": "x" * 900_000}).status_code == 400


def test_of_large_bodies_that_come_together_some_are_served(path):
    body = request_of({"prompt": "x", "max_tokens": 1, "user": "u" * 900_000})
    with Server(path, "--max-requests", "2", "--max-body", "1000000") as server, ExitStack() as stack:
        senders = [stack.enter_context(connect(server.url)) for _ in range(4)]
        for start in range(0, len(body), 2**15):
            psutil.Process(server.process.pid).suspend()  # so that it finds a part of each
            for each in senders:
                each.sendall(body[start : start + 2**15])
            psutil.Process(server.process.pid).resume()
            server.http.get("/health")
        assert {each.recv(12)[-3:] for each in senders} == {b"200", b"429"}


def test_too_many_log_probabilities_are_refused(path):
    with Server(path) as server:
        asked = {"prompt": "x" * 400, "logprobs": 100, "max_tokens": 1, "echo": True}
        for fields in ({"n": 128}, {"prompt": "x", "n": 16, "max_tokens": 400, "ignore_eos": True}):
            response = server.http.post("/v1/completions", json=asked | fields)
            assert response.status_code == 400 and "too many log-probabilities" in response.text
        choices = server.http.post("/v1/completions", json=asked | {"n": 3, "temperature": 0}).json()[
            "choices"
        ]
        assert (
            choices[0]["logprobs"]["text_offset"][-1] == 400
            and choices[2]["logprobs"]["tokens"] == choices[0]["logprobs"]["tokens"]
        )


async def test_a_prompt_is_prepared_once_for_all_its_choices(seeing, monkeypatch):
    context, calls, tokens = seeing().context(), [], Projection.tokens
    monkeypatch.setattr(Projection, "tokens", lambda *given: calls.append(1) or tokens(*given))
    options = {"max_tokens": 8, "temperature": 2, "ignore_eos": True}
    first = context.astream(shown(noise(), "What?"), seed=1, **options)
    texts = []
    for stream in (first, first.resample(2), first.resample(1)):
        texts.append("".join([chunk.text async for chunk in stream]))
    assert len(calls) == 1
    assert (
        texts[0] == texts[2] != texts[1] == context.generate(shown(noise(), "What?"), seed=2, **options).text
    )


def test_silent_connections_and_stalled_readers_are_closed(path, tmp_path):
    with Server(path, prelude=hurried(_connections__SILENCE=0.5, _connections__STALL=0.5)) as server:
        with connect(server.url) as silent, connect(server.url) as partial, connect(server.url) as stalled:
            partial.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
            stalled.sendall(
                request_of({"prompt": "x" * 400, "logprobs": 100, "max_tokens": 1, "echo": True, "n": 16})
            )
            wait_until(lambda: "status=200" in server.log, 100)
            wait_until(lambda: not server.connections)
            assert silent.recv(1) == b""
        assert server.http.post("/v1/completions", json=HI).status_code == 200


@windows_lacks("limit on open files")
def test_the_limit_of_open_files_is_one_line_and_shuts_nobody_out(path):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    with Server(path, "--preload", preexec_fn=limit) as server, ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(connect(server.url))
        assert server.http.post("/v1/completions", json=HI, timeout=15).status_code == 200
        assert sum("connections" in line for line in server.log.splitlines()) == 1


def test_a_frozen_process_is_replaced(path):
    with Server(f"m={path}", "--preload", prelude=hurried(_process__MAX_MISSED=4)) as server:
        server.children[0].suspend()
        response = server.http.post("/v1/completions", json=HI)
        assert response.status_code == 503 and "stopped answering" in response.text
        assert server.http.post("/v1/completions", json=HI).status_code == 200
        assert server.health("m", "restarts") == 1


def test_a_long_prompt_is_not_taken_for_a_hang(smol):
    with Server(f"m={smol.path}", "--preload", prelude=hurried(_process__MAX_MISSED=4)) as server:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json={"prompt": [5, 6] * 4000}, timeout=7)
        assert (server.health("m"), server.health("m", "restarts")) == ("ready", 0)


def test_a_frozen_worker_gives_503_until_it_is_back(path, start_worker):
    worker = start_worker()
    with Server(f"m={path}", "--rpc", worker.address, "--preload") as server:
        assert server.http.post("/v1/completions", json=HI).status_code == 200
        psutil.Process(worker.process.pid).suspend()
        response = server.http.post("/v1/completions", json=HI)
        assert response.status_code == 503 and "a worker stopped answering" in response.text
        assert server.http.get("/health").status_code == 503
        psutil.Process(worker.process.pid).resume()
        wait_until(lambda: server.health("m") == "ready", 100)
        assert server.http.post("/v1/completions", json=HI).status_code == 200
