"""examples/ray_batch.py on a local cluster."""

import os
import signal
import sys

import numpy as np
import pytest
import ray
from helpers import ROOT

import llamapy

sys.path.append(str(ROOT / "examples"))
import ray_batch


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"))
    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    yield
    ray.shutdown()


def test_every_row_comes_once_though_an_actor_is_killed(cluster, monkeypatch, tmp_path):
    class Doomed(ray_batch.Generate):
        def __call__(self, batch):
            done = super().__call__(batch)
            if 70 in batch["id"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return done

    monkeypatch.setattr(ray_batch, "Generate", Doomed)
    prompts = [f"What is {number} plus one?" for number in range(128)]
    prompts[5] = "word " * 9000  # past the 8,192 tokens that the context grows to
    given = ray.data.from_items(
        [{"id": n, "prompt": prompt} for n, prompt in enumerate(prompts)], override_num_blocks=4
    )
    rows = sorted(ray_batch.pipeline(given, cores=1).take_all(), key=lambda row: row["id"])
    assert (tmp_path / "killed").exists()
    assert [(row["id"], row["prompt"]) for row in rows] == list(enumerate(prompts))
    assert [(row["id"], row["error"][:16]) for row in rows if row["error"]] == [(5, "ContextFullError")]
    assert all(row["reply"] for row in rows if not row["error"])
    expected = llamapy.Model.from_pretrained(ray_batch.EMBEDDER).embedder().embed(rows[70]["reply"])[0]
    assert np.dot(rows[70]["embedding"], expected) > 0.999
