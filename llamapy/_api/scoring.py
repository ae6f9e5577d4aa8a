"""The log-probabilities of a text, and of several continuations of one prompt."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from .._loop.generation import GenerationLoop
from .._loop.outputs import EvaluationOutput, ScoreOutput
from .._loop.requests import EvaluateRequest, Pin, ScoreRequest
from .._loop.results import Score
from .._prompt.prepare import check_fits
from .._safe.sampler import logprobs_of
from . import many


def score(loop: GenerationLoop, tokens: list[int]) -> Score:
    if len(tokens) < 2:
        raise ValueError(f"scoring needs at least 2 tokens, and the text has {len(tokens)}")
    if min(tokens) < 0:
        raise ValueError("an image or a sound has no probability; score_choices scores what follows one")
    check_fits(len(tokens), loop.context.max_length, "text")
    output = ScoreOutput(ScoreRequest(tokens=tokens[:-1], targets=tokens[1:]))
    loop.complete(output)
    return Score(tokens, np.array(output.logprobs, np.float32))


def score_choices(loop: GenerationLoop, prompt: list[int], choices: list[list[int]]) -> list[Score]:
    """The prompt's own logits score each choice's first token. The rest start from the cached prompt."""
    if not prompt:
        raise ValueError("the prompt is empty")
    for index, choice in enumerate(choices):
        if not choice:
            raise ValueError(f"choice {index} is empty")
        check_fits(len(prompt) + len(choice), loop.context.max_length, f"prompt with choice {index}")
    if not choices:
        return []
    evaluated = EvaluationOutput(EvaluateRequest(tokens=prompt, pin=Pin()))
    loop.complete(evaluated)
    firsts = logprobs_of([choice[0] for choice in choices], evaluated.logits.values)

    def rest_of(choice: list[int]) -> ScoreOutput:
        return ScoreOutput(ScoreRequest(tokens=prompt + choice[:-1], targets=choice[1:]))

    scores = []
    with closing(many.in_order(loop, choices, rest_of)) as rests:
        for choice, first, rest in zip(choices, firsts, rests, strict=True):
            if isinstance(rest, Exception):
                raise rest
            rest.raise_failure()
            scores.append(Score(choice, np.array([first, *rest.logprobs], np.float32)))
    if loop.adapters != evaluated.logits.adapters:  # another thread has changed them in between
        return score_choices(loop, prompt, choices)
    return scores
