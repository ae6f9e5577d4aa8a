"""Columns, mistakes and bars, as a data scientist meets them."""

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from helpers import GREEDY, assert_close

import llamapy

pytestmark = pytest.mark.one_engine

TEXTS = ["one", "two words"]


@pytest.mark.parametrize("column", [np.array, lambda values: pd.Series(values, index=[7, 3])])
def test_a_column_serves_as_a_list(context, cross_encoder, column):
    def outputs(kind):
        embedder, texts, question = context.model.embedder(), kind(TEXTS), {"Which?": kind(["a", "b"])}
        scores = [
            *embedder.embed(texts)[:, 0],
            *embedder.count_tokens(texts),
            *cross_encoder.embedder().rerank("q", texts),
            *(each.logprobs.sum() for each in context.score_choices("a", texts)),
            *(each["Which?"].probabilities["a"] for each in context.decide_many(texts, question)),
        ]
        options = {"stop": texts, "dry_sequence_breakers": texts, "max_tokens": 2, **GREEDY}
        replies = [*context.generate_many(texts, **options), context.generate(kind([5, 6]), **options)]
        return scores, [each.tokens for each in replies], context.model.detokenize(kind([100, 101]))

    found, expected = outputs(column), outputs(list)
    assert_close(found[0], expected[0])
    assert found[1:] == expected[1:]


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_a_missing_value_is_named_by_its_row(context, missing):
    column = pd.Series(["a", "b", missing], dtype=object)
    for use in (
        context.model.embedder().embed,
        lambda rows: list(context.generate_many(rows, max_tokens=1)),
        lambda rows: list(context.decide_many(rows, {"Is it?": bool})),
    ):
        with pytest.raises(TypeError, match="at index 2"):
            use(column)


def test_mistakes_show_a_way_on(model, context):
    with pytest.raises(TypeError, match="generate_many"):
        context.generate(["a", "b"])
    with pytest.raises(FileNotFoundError, match="from_pretrained"):
        llamapy.Model("user/repo")
    with pytest.raises(AttributeError, match=r"model\.context\(\)\.generate"):
        model.generate("a")
    with pytest.raises(AttributeError, match=r"model\.embedder\(\)\.embed"):
        model.embed("a")
    with pytest.raises(TypeError, match="one column"):
        context.decide_many(pd.DataFrame({"text": TEXTS}), {"Is it?": bool})


def test_long_texts_are_counted_and_cut_where_the_error_says(minilm, cross_encoder):
    embedder, ranker, long = minilm.embedder(), cross_encoder.embedder(), "word " * 700
    assert embedder.count_tokens(["a", long, "word " * 9000]) == [3, 702, 9002]
    with pytest.raises(llamapy.ContextFullError, match="limit is 512; truncate=True cuts it to 256"):
        embedder.embed(long)
    assert_close(embedder.embed(long, truncate=2), embedder.embed("word word"), 1e-3)
    assert_close(
        ranker.rerank("a b", [long, "c"], truncate=2), ranker.rerank("a b", ["word word", "c"]), 1e-2
    )


@pytest.mark.parametrize("has_widgets", [False, True])
def test_bars_show_in_a_real_kernel(path, hub, has_widgets):
    hub.files = {"m.gguf": path.read_bytes()}
    hiding = "" if has_widgets else "sys.modules['ipywidgets'] = None"
    cells = [
        f"import os, sys; os.environ.update({hub.env}); os.environ.pop('TQDM_DISABLE', None); {hiding}",
        "import llamapy; model = llamapy.Model.from_pretrained('us/model'); context = model.context()",
        "model.embedder().embed(['a'], progress=True);",
        "list(context.generate_many(['a'], max_tokens=1, progress=True));",
        "list(context.decide_many(['a'], {'Is it?': bool}, progress=True));",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    for cell in nbclient.execute(notebook).cells[1:]:
        shown = str(cell.outputs)
        assert "%|" in shown and ("jupyter.widget" in shown) == has_widgets, shown
