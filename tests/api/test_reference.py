"""Real models against transformers. LLAMAPY_TEST_REFERENCE may name another file of the same form."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_close

pytestmark = pytest.mark.each_engine

FILE = Path(os.environ.get("LLAMAPY_TEST_REFERENCE", ROOT / "tests/data/reference.json"))
REFERENCE = json.loads(FILE.read_text("utf-8"))
CASES = REFERENCE["prompts"] + REFERENCE["chats"]


@pytest.mark.parametrize("case", REFERENCE["tokenize"])
def test_tokens(smol, case):
    assert smol.tokenize(case["text"]) == case["tokens"]
    assert smol.detokenize(case["tokens"]) == case["text"]


@pytest.mark.parametrize("case", REFERENCE["chats"])
def test_chat_prompts(smol, case):
    assert smol.chat_tokens(case["messages"]) == case["tokens"]


@pytest.mark.parametrize("case", CASES)
def test_greedy_text_and_logprobs(smol, case):
    prompt, context = case.get("text") or case["messages"], smol.context(n_ctx=256)
    reply = context.generate(prompt, temperature=0, max_tokens=len(case["greedy"]))
    assert (reply.tokens, reply.text) == (case["greedy"], case["greedy_text"])
    assert reply.usage.prompt_tokens == len(case["tokens"])

    top = context.generate(prompt, temperature=0, max_tokens=1, logprobs=20).logprobs[0].top
    assert_close([top[token] for token in case["next_top5"]], case["next_top5_logprobs"], 0.02)


@pytest.mark.parametrize("case", [case for case in CASES if "token_logprobs" in case])
def test_scores(smol, case):
    score = smol.context(n_ctx=256).score(case.get("text") or case["messages"])
    header = smol.tokenize("<|im_start|>assistant\n") if "messages" in case else []  # it is not scored
    assert score.tokens + header == case["tokens"]
    expected = case["token_logprobs"][: len(score.tokens) - 1]
    assert_close(score.logprobs, expected, 0.05)
    assert score.perplexity == pytest.approx(math.exp(-np.mean(expected)), rel=0.01)


def test_embeddings(minilm):
    vectors = minilm.embedder().embed(case["text"] for case in REFERENCE["embeddings"])
    expected = np.array([case["vector"] for case in REFERENCE["embeddings"]])
    assert vectors.dtype == np.float32
    assert (vectors * expected).sum(axis=1).min() >= 0.999


def test_rerank_scores(cross_encoder):
    case = REFERENCE["rerank"]
    assert_close(cross_encoder.embedder().rerank(case["query"], case["documents"]), case["scores"], 0.05)
