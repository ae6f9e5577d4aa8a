"""Unigram tokenizers, XLM-RoBERTa and cased BERT. scripts/compare has their real weights."""

import functools

import encoders
import numpy as np
import pytest
from encoders import CASED, MULTILINGUAL, TEXTS, XLM_R
from helpers import assert_close
from tokenizers import Tokenizer

import llamapy


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def convert(tokenizer, architecture):
        folder = tmp_path_factory.mktemp("encoder") / "source"
        weights = encoders.write(folder, tokenizer, architecture)
        reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
        reference.no_truncation(), reference.no_padding()
        return llamapy.Model(llamapy.convert(folder, folder.with_name("m.gguf"), "f32")), reference, weights

    return convert


@pytest.mark.parametrize(
    ("tokenizer", "architecture", "first_position"),
    [(MULTILINGUAL, "BertModel", 0), (XLM_R, "XLMRobertaForMaskedLM", 2), (CASED, "BertForMaskedLM", 0)],
)
def test_tokens_and_vectors(converted, tokenizer, architecture, first_position):
    if tokenizer == CASED and llamapy.engine().route == "conda-forge":
        with pytest.raises(llamapy.LoadError, match="too old to keep them"):
            converted(tokenizer, architecture)
        return
    model, reference, weights = converted(tokenizer, architecture)
    for text in TEXTS:
        assert model.tokenize(text, parse_special=False) == reference.encode(text).ids, text
    embedder = model.embedder()
    assert embedder.n_ctx == 66 - first_position
    expected = [encoders.states(weights, reference.encode(t).ids, first_position).mean(0) for t in TEXTS[:6]]
    assert_close(embedder.embed(TEXTS[:6], normalize=False), expected, 0.005)


def test_a_reranker_of_xlm_roberta(converted):
    model, reference, weights = converted(XLM_R, "XLMRobertaForSequenceClassification")

    def score(document):
        first = encoders.states(weights, reference.encode("茶?", document).ids, 2)[0]
        inner = np.tanh(encoders.dense(weights, "classifier.dense", first))
        return encoders.dense(weights, "classifier.out_proj", inner)[0]

    assert_close(model.embedder().rerank("茶?", TEXTS[4:7]), list(map(score, TEXTS[4:7])), 0.005)
    assert model.tokenize("a </s> b", parse_special=False).count(2) == 1
