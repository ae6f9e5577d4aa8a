"""Generates and embeds over a Ray Data set, with one actor for each GPU or group of cores.

    python examples/ray_batch.py PROMPTS.jsonl OUTPUT_FOLDER

Each row of the input has a "prompt". It needs `pip install "ray[data]"`, and llamapy on every node.
"""

import sys
from typing import Any

import numpy as np
import ray

import llamapy

Batch = dict[str, Any]

CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct:q8_0", "sentence-transformers/all-MiniLM-L6-v2"


class Generate:
    def __init__(self, model: str, cores: int, **options: Any) -> None:
        # Ray shows an actor only its own GPUs, so the default placement is the right one.
        self.context = llamapy.Model.from_pretrained(model, progress=False).context(n_threads=cores)
        self.options = options

    def __call__(self, batch: Batch) -> Batch:
        chats = [[{"role": "user", "content": prompt}] for prompt in batch["prompt"].tolist()]
        results = list(self.context.generate_many(chats, return_exceptions=True, **self.options))
        replies = ["" if isinstance(each, Exception) else each.text for each in results]
        errors = [repr(each) if isinstance(each, Exception) else "" for each in results]
        return {**batch, "reply": replies, "error": errors}


class Embed:
    def __init__(self, model: str, cores: int) -> None:
        self.embedder = llamapy.Model.from_pretrained(model, progress=False).embedder(n_threads=cores)

    def problem(self, text: str) -> str:
        try:
            self.embedder.count_tokens(text)
        except (llamapy.ContextFullError, TypeError, ValueError) as error:
            return repr(error)
        return ""

    def __call__(self, batch: Batch) -> Batch:
        errors = [
            error or self.problem(text) for error, text in zip(batch["error"], batch["reply"], strict=True)
        ]
        sound = [index for index, error in enumerate(errors) if not error]
        vectors = np.zeros((len(errors), self.embedder.dim), np.float32)
        vectors[sound] = self.embedder.embed(batch["reply"][sound].tolist())
        return {**batch, "embedding": vectors, "error": errors}


def stage(rows: Any, actor: type, model: str, cores: int, gpus: int = 0, **options: Any) -> Any:
    """Run the stage. By default, Ray Data starts a lost actor again, and runs its batch again."""
    resources = ray.cluster_resources()
    count = int(resources["GPU"] // gpus if gpus else resources["CPU"] // cores)
    return rows.map_batches(
        actor,
        fn_constructor_kwargs={"model": model, "cores": cores, **options},
        compute=ray.data.ActorPoolStrategy(size=count),
        batch_size=32,
        num_cpus=cores,
        num_gpus=gpus,
    ).materialize()  # so that each stage has the whole cluster


def pipeline(rows: Any, cores: int) -> Any:
    gpus = 1 if ray.cluster_resources().get("GPU") else 0
    replies = stage(rows.materialize(), Generate, CHAT, cores, gpus, max_tokens=32, temperature=0)
    return stage(replies, Embed, EMBEDDER, cores, gpus)


if __name__ == "__main__":
    ray.init()
    pipeline(
        ray.data.read_json(sys.argv[1]), cores=min(4, int(ray.cluster_resources()["CPU"]))
    ).write_parquet(sys.argv[2])
