"""One model split 3 to 1 across two workers. They run on this machine, so no GPU is needed."""

import subprocess
import sys
from contextlib import ExitStack

import llamapy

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

    # Close the model before its workers end: the engine cannot survive losing one.
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with llamapy.Model.from_pretrained(name, "q8_0", devices=devices, tensor_split=[3, 1]) as model:
        print(model.placement)
        with model.context() as context:
            print(context.generate("The capital of France is", max_tokens=8, temperature=0))
