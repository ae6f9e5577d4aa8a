"""`generate_many`."""

import itertools
import sys

import pydantic
import pytest
from helpers import EXACT, GREEDY, Steps, resident_mib, tokens

import llamapy
from llamapy import Request


def test_it_is_lazy_ordered_and_batched(model):
    context, taken = model.context(n_seq_max=4, **EXACT), itertools.count()
    steps = Steps(context).hold()

    def prompts():
        for number in taken:
            if number == 7:
                steps.release()
            yield [10 + number % 200]

    results = context.generate_many(prompts(), max_tokens=10, **GREEDY)
    assert next(taken) == 0
    replies = list(itertools.islice(results, 20))
    results.close()
    context._loop.join()
    assert next(taken) <= 20 + 64 * 4 + 1
    assert steps.batches[1:11] == [4] * 10
    assert [r.tokens for r in replies] == [
        context.generate([11 + n], max_tokens=10, **GREEDY).tokens for n in range(20)
    ]


def test_a_failure_is_raised_in_its_turn_with_its_index(context, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)  # or there is no bar
    results = context.generate_many(["a", "b", tokens(513), "c"], max_tokens=2, progress=True)
    assert [next(results).usage.prompt_tokens, next(results).usage.prompt_tokens] == [1, 1]
    with pytest.raises(llamapy.ContextFullError, match="index 2: the prompt has 513 tokens"):
        next(results)
    assert "2/4" in capsys.readouterr().err
    assert list(context.generate_many([])) == []
    for one in ("abc", Request("abc")):
        with pytest.raises(TypeError, match="iterable of prompts"):
            context.generate_many(one)


class Never(pydantic.BaseModel):
    on: bool

    @pydantic.field_validator("on")
    @classmethod
    def refuse(cls, _value):
        raise ValueError("not today")


def test_each_kind_of_failure_can_be_returned_in_its_place(context):
    rows = [
        Request("a", regex="x"),
        "",
        5,
        Request("a", temperature=-1),
        Request("a", regex="[xy]", logit_bias={3 + ord(c): float("-inf") for c in "xy"}),
        Request("a", schema=Never, max_tokens=50),
        "a",
    ]
    results = list(context.generate_many(rows, return_exceptions=True, max_tokens=3, seed=1))
    kinds = [ValueError, TypeError, ValueError, llamapy.Error, llamapy.GrammarError]
    assert list(map(type, results)) == [llamapy.Completion, *kinds, llamapy.Completion]
    assert all(f"index {index}: " in str(results[index]) for index in range(1, 6))
    assert (results[0].text, results[5].completion.text[:7]) == ("x", '{"on": ')


def test_the_inputs_own_error_and_a_close_always_end_the_run(context):
    def broken():
        yield "a"
        raise KeyError("mine")

    results = context.generate_many(broken(), return_exceptions=True, max_tokens=1)
    assert next(results).finish_reason
    with pytest.raises(KeyError, match=r"^'mine'$"):
        next(results)
    results = context.generate_many(itertools.repeat(""), return_exceptions=True)
    assert isinstance(next(results), ValueError)
    context.close()
    with pytest.raises(llamapy.ClosedError):
        next(results)


def test_a_requests_options_win(context):
    rows = [Request("a", max_tokens=2), "a", Request("a", max_tokens=4, logprobs=0)]
    replies = list(context.generate_many(rows, max_tokens=3, **GREEDY))
    assert [(len(r.tokens), r.logprobs is None) for r in replies] == [(2, True), (3, True), (4, False)]
    with pytest.raises(TypeError, match="did you mean 'max_tokens'"):
        Request("a", max_token=1)


@pytest.mark.one_engine
def test_10000_rows_with_their_own_schemas_in_flat_memory(context):
    def rows():
        for number in range(10_000):
            properties = {"row": {"const": number}, "on": {"type": "boolean"}}
            schema = {"type": "object", "properties": properties, "required": ["row", "on"]}
            yield Request(tokens(600) if number % 100 == 50 else "a", schema=schema)

    resident = {}
    for number, result in enumerate(context.generate_many(rows(), return_exceptions=True)):
        if number % 100 == 50:
            assert isinstance(result, llamapy.ContextFullError)
        else:
            assert result.parsed["row"] == number
        if number in (2000, 9999):
            resident[number] = resident_mib()
    assert resident[9999] - resident[2000] < 10


def test_results_keep_up_with_rows_that_come_slowly(context):
    read = []

    def rows():
        while True:
            context._loop.join()
            read.append("a")
            yield "a"

    for n_taken, _ in zip(range(100), context.generate_many(rows(), max_tokens=1), strict=False):
        assert len(read) - n_taken <= 4 * context.n_seq_max
