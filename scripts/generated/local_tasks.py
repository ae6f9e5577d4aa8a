"""Writes tasks for lm-evaluation-harness that need no download: choices, perplexity and generation."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any

from benchmark import passages

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Canada": "Ottawa",
    "Australia": "Canberra",
    "Mongolia": "Ulaanbaatar",
    "Burkina Faso": "Ouagadougou",
    "Bhutan": "Thimphu",
    "Suriname": "Paramaribo",
    "Malawi": "Lilongwe",
    "Moldova": "Chisinau",
    "Tuvalu": "Funafuti",
    "Comoros": "Moroni",
}
NAMES = ["capitals", "passages", "answers"]


def write(folder: Path, rounds: int = 1) -> Path:
    """Write the task, and return its folder for `--include_path`.

    Each round asks for every capital, among other wrong ones.
    """
    dice, questions = random.Random(0), []
    for country, capital in [*CAPITALS.items()] * rounds:
        choices = [capital, *dice.sample(sorted(set(CAPITALS.values()) - {capital}), 3)]
        dice.shuffle(choices)
        questions.append(
            {"country": country, "capital": capital, "choices": choices, "right": choices.index(capital)}
        )
    asking = {"doc_to_text": "The capital of {{country}} is"}
    tasks: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "capitals": (
            questions,
            {
                **asking,
                "output_type": "multiple_choice",
                "doc_to_choice": "choices",
                "doc_to_target": "right",
            },
        ),
        "passages": (
            [{"text": text} for text in passages.PROMPTS.values()],
            {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        ),
        "answers": (
            questions[: len(CAPITALS)],
            {
                **asking,
                "output_type": "generate_until",
                "doc_to_target": " {{capital}}",
                "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8},
            },
        ),
    }
    for name, (rows, settings) in tasks.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        source = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        }
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, "test_split": "test", **source, **settings})
        )
    return folder
