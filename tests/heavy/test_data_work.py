"""Decisions and multilingual embeddings on real weights, against transformers and sentence-transformers."""

import nbclient
import nbformat
import numpy as np
import pytest
import torch
import transformers
from encoders import CASED, MULTILINGUAL, TEXTS, XLM_R
from generated import labelled
from helpers import ROOT, user
from sentence_transformers import SentenceTransformer

import llamapy
from llamapy._prompt.decisions.inputs import subject_of

SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def test_the_scores_under_each_answer():
    context = llamapy.Model.from_pretrained(SMOL, "f16", progress=False).context()
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    questions = {"Which team?": ["billing", "billing error", "shipping"], "Is it angry?": bool}
    questions["How urgent is it?"] = range(8, 11)

    def scores(probe):
        assert tokenizer.encode(tokenizer.decode(probe.tokens)) == probe.tokens
        found = []
        for ending in probe.endings:
            with torch.no_grad():
                rows = reference(torch.tensor([probe.tokens + ending[:-1]])).logits[0, -len(ending) :]
            found.append(float(rows.log_softmax(-1)[range(len(ending)), ending].sum()))
        return np.array(found)

    readout, text = context._decider.asking(questions)._readout, "You charged me twice!"
    expected = readout.odds(
        [*map(scores, readout.probes(subject_of(text)))], [*map(scores, readout.baselines)]
    )
    for answer, theirs in zip(context.decide(text, questions).values(), expected, strict=True):
        ours = [list(answer.probabilities.values()), list(answer.logprobs.values())]
        print("\nprobabilities and log-probabilities are within", np.abs(np.subtract(ours, theirs)).max(1))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.02)


def test_decisions_beat_raw_scores():
    """Raw scores are those of each label as the whole reply, to a prompt that lists the labels."""
    context, gains = llamapy.Model.from_pretrained(SMOL, "q8_0", progress=False).context(), []
    for name, task in (labelled.CHOSEN_ON | labelled.HELD_OUT).items():
        (texts, labels), options = zip(*task.rows, strict=True), list(task.sentences)
        words = [{True: "Yes", False: "No"}.get(each, each) for each in options]
        asked = f"{task.question} Answer with one of: {', '.join(words)}."
        scores = (context.score_choices(user(f"{text}\n\n{asked}"), words) for text in texts)
        raw = [options[np.argmax([each.logprobs.sum() for each in row])] for row in scores]
        answers = [each[task.question] for each in context.decide_many(texts, {task.question: options})]
        before, after = (np.mean(np.equal(each, labels)) for each in (raw, [each.value for each in answers]))
        sureness = np.mean([each.probability for each in answers])
        print(f"\n{name}: {len(texts)} rows, raw {before:.0%}, decide {after:.0%} at {sureness:.0%}", end="")
        gains.append(after - before)
    assert np.mean(gains) > 0.2 and sum(gain >= 0.2 for gain in gains) >= 3


@pytest.mark.parametrize("name", [MULTILINGUAL, XLM_R, CASED])
def test_tokens_and_vectors(name):
    model = llamapy.Model.from_pretrained(name, progress=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert [model.tokenize(each, parse_special=False) for each in TEXTS] == list(map(tokenizer.encode, TEXTS))
    reference, embedder = SentenceTransformer(name, device="cpu"), model.embedder(truncate=True)
    for options in ({}, {"prompt": "query: "}):
        theirs = reference.encode(TEXTS, normalize_embeddings=True, **options)
        least = (embedder.embed(TEXTS, **options) * theirs).sum(1).min()
        print(f"\n{name}: the least cosine is {least:.6f}")
        assert least > 0.999


def test_the_example_in_a_real_kernel(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    source = (ROOT / "examples/label_and_search.py").read_text("utf-8")
    (cell,) = nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])).cells
    shown = "".join(each.get("text") or str(each.get("data")) for each in cell.outputs)
    print(shown)
    assert "0/4" in shown and "Embedding:" in shown
    assert "paquete? -> My parcel" in shown and "-> The app crashes" in shown
    assert all(team in shown for team in ("billing", "shipping", "technical"))
