"""xllamacpp: llama.cpp's server in the process, on the engine that its wheel brings."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from . import workload as work
from .clients import Clients, free_port
from .xllama_server import start


class Server:
    def __init__(self, setup: work.Setup) -> None:
        port = free_port()
        self._server = start(setup.model, port, setup.threads, False, 4 * work.N_CTX)
        self._clients = Clients(port, None, ignore_eos=True, stream_options={"include_usage": True})

    def served(self) -> int:
        return self._clients.run()

    def first_token(self) -> float:
        return self._clients.first_token()

    def _complete(self, prompt: list[int], count: int, cache: bool = False) -> int:
        request = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "cache_prompt": cache}
        return int(self._server.handle_completions(request)["usage"]["completion_tokens"])

    def generate(self) -> int:
        return self._complete(work.SHORT_PROMPT, work.REPLY_TOKENS)

    def prompt(self) -> int:
        self._complete(work.fresh_tokens(work.PROMPT_TOKENS), 1)
        return work.PROMPT_TOKENS

    def threads(self) -> int:
        prompts = [work.fresh_tokens(8) for _ in range(work.STREAMS)]
        with ThreadPoolExecutor(work.STREAMS) as pool:
            return sum(pool.map(lambda prompt: self._complete(prompt, work.STREAM_TOKENS), prompts))

    def shared(self) -> None:
        with ThreadPoolExecutor(work.REQUESTS) as pool:
            list(pool.map(lambda p: self._complete(p, work.ANSWER_TOKENS, True), work.sharing_requests()))


if __name__ == "__main__":
    work.serve(Server)
