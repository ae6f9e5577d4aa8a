"""Two copies of a model behind one context, against one copy that is split. Workers stand in for GPUs."""

import subprocess
import sys
import time
from contextlib import ExitStack

import llamapy

PROMPTS = [f"{number}, {number + 1}, {number + 2}," for number in range(16)]


def tokens_a_second(model: llamapy.Model) -> float:
    with model.context() as context:
        start = time.perf_counter()
        replies = context.generate_many(PROMPTS, max_tokens=16, ignore_eos=True)
        return sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - start)


with ExitStack() as workers:
    devices = []
    for _ in range(2):
        command = [sys.executable, "-m", "llamapy", "worker", "--port", "0", "--threads", "1"]
        worker = workers.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        workers.callback(worker.terminate)
        assert worker.stderr
        if not (line := worker.stderr.readline()).startswith("listening on"):
            sys.exit(line)
        devices += llamapy.connect(line.split()[-1])[:1]

    # Close each model before its workers end: the engine cannot survive losing one.
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for replicas in (1, 2):
        with llamapy.Model.from_pretrained(name, "q8_0", devices=devices, replicas=replicas) as model:
            print(f"{model.placement}\n\nreplicas={replicas}: {tokens_a_second(model):.0f} tokens/s\n")
