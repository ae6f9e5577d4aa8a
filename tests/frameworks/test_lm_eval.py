"""`scripts/compare` holds the harness's results to those through transformers."""

import json
import sys
from types import SimpleNamespace

import pytest
from generated import local_tasks
from helpers import Steps, assert_close, run, user

from llamapy.lm_eval import LlamapyLM

pytestmark = pytest.mark.one_engine


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_the_command(smol_q8, tmp_path, own_core):
    words = [
        "--model",
        "llamapy",
        "--model_args",
        f"model={smol_q8.path},max_length=256",
        "--output_path",
        tmp_path,
    ]
    words += ["--include_path", local_tasks.write(tmp_path), "--tasks", ",".join(local_tasks.NAMES)]
    run(sys.executable, "-m", "llamapy.lm_eval", *words, env={"HF_HUB_OFFLINE": "1"})
    results = json.loads(next(tmp_path.rglob("results_*.json")).read_text())["results"]
    assert results["capitals"]["acc,none"] > 0.7
    assert results["answers"]["exact_match,none"] > 0.2
    assert 0.2 < results["passages"]["bits_per_byte,none"] < 1.5


def test_choices_share_their_prompt(model, context):
    lm = LlamapyLM(model, n_ctx=2048)
    asked = [(str(number) * 200, ending) for ending in (" ab", " cd", " e", "") for number in range(9)]
    steps = Steps(lm.context)
    found = lm.loglikelihood(requests(*asked))
    assert steps.take() == 9 * (200 + 2 + 2 + 1)
    expected = [context.score(prompt + ending).logprobs[199:].sum() for prompt, ending in asked]
    assert_close([logprob for logprob, _ in found], expected, 0.05)


def test_greedy_continuations_and_long_texts(reciting, model, context):
    lm = LlamapyLM(reciting(b"a", b"b").model, max_length=8)
    assert [greedy for _, greedy in lm.loglikelihood(requests(("x" * 99, "ab"), ("x", "aa")))] == [
        True,
        False,
    ]
    assert lm.generate_until(requests(("x" * 99, {"until": ["b"], "max_gen_toks": 4}))) == ["a"]

    lm, text = LlamapyLM(model, max_length=4), "abcdefgh"
    expected = (
        context.score([1, *model.tokenize("abcd")]).logprobs.sum() + context.score("defgh").logprobs.sum()
    )
    assert_close(lm.loglikelihood_rolling(requests((text,), ("",))), [expected, 0], 0.05)


def test_a_chat_template(tiny_file):
    lm = LlamapyLM(tiny_file(add_bos=True))
    assert lm.tok_encode(lm.apply_chat_template(user("a"))) == lm.model.chat_tokens(user("a"))
    begun = [*user("a"), {"role": "assistant", "content": "It is"}]
    assert lm.apply_chat_template(begun, add_generation_prompt=False).endswith("assistant\nIt is")
    with pytest.raises(TypeError, match="unknown option 'dtype'"):
        LlamapyLM(lm.model, dtype="auto")


def test_settings_that_tasks_pass_to_every_model(path):
    model = LlamapyLM(path, trust_remote_code=True)
    assert "num_beams" not in model._generation("a", {"num_beams": 1, "max_gen_toks": 2}).options
    with pytest.raises(ValueError, match="num_beams"):
        model._generation("a", {"num_beams": 4, "max_gen_toks": 2})
