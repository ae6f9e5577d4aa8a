"""Serves a model with llama.cpp's own server, from xllamacpp: MODEL PORT THREADS unified|separate CELLS."""

from __future__ import annotations

import signal
import sys

import xllamacpp

from .workload import STREAMS


def start(model: str, port: int, threads: int, is_unified: bool, n_ctx: int) -> xllamacpp.Server:
    params = xllamacpp.CommonParams()
    params.model.path, params.hostnames, params.port = model, ["127.0.0.1"], port
    params.n_ctx, params.n_parallel, params.kv_unified = n_ctx, STREAMS, is_unified
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    return xllamacpp.Server(params)


if __name__ == "__main__":
    model, port, threads, layout, n_ctx = sys.argv[1:]
    server = start(model, int(port), int(threads), layout == "unified", int(n_ctx))
    signal.pause()
