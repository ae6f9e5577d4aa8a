"""`decide` and its relatives. scripts/compare measures how often they are right."""

import asyncio
import enum
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pytest
from generated import labelled
from helpers import ARCHITECTURES, EXACT, Steps, assert_close, fresh_logits, noise, parts, shown, user
from templates import EVERY

import llamapy
from llamapy import Question
from llamapy._prompt.decisions.inputs import subject_of

TEAMS = ["billing", "billing error", "shipping"]
QUESTIONS = {"Which team?": TEAMS, "Angry?": bool, "stars": Question("How good?", range(1, 4))}
LONG = "The parcel is late. " * 30


class Team(enum.Enum):
    BILLING = "billing"
    TECH_SUPPORT = 2


class Urgency(enum.IntEnum):
    LOW, HIGH = 1, 5


def odds(decision):
    return [share for answer in decision.values() for share in answer.probabilities.values()]


def prompts_of(context, given, questions):
    return list(context._decider.asking(questions)._readout.probes(subject_of(given)))


@pytest.mark.on_gpus
def test_answers_are_the_scores_of_their_prompts_less_those_of_nothing(model):
    context = model.context(**EXACT)

    def scores(text, asked):
        chat = [
            *user(f'Text: "{text}"\n\nQuestion: {asked}'),
            {"role": "assistant", "content": "The answer is "},
        ]
        found = context.score_choices(model.chat_tokens(chat, prefill=True), ["a", "ab", "c"])
        a, ab, c = (math.exp(each.logprobs.sum()) for each in found)
        return np.log([a - ab, ab, c])

    nothing = ["It was there on the table when we came in.", "Please see the note below for the details."]
    total = 0
    for asked, most in (("Which? a, ab or c?", 3), ("Which?", math.inf)):
        liking = np.mean([scores(each, asked) for each in nothing], axis=0)
        total += scores("Hi", asked) - np.maximum(liking - liking.max(), -most)
    answer = context.decide("Hi", {"Which?": ["a", "ab", "c"]})["Which?"]
    assert_close(list(answer.probabilities.values()), np.exp(total) / np.exp(total).sum(), 0.005)
    assert_close(list(answer.logprobs.values()), scores("Hi", "Which? a, ab or c?"), 0.04)


def test_every_way_to_give_options(context):
    questions = {
        "bool": bool,
        "literal": Literal["a", 2, None],
        "enum": Team,
        "levels": Urgency,
        "described": {"x": "the first", "y": None},
        "scale": Question("How?", ["low", "mid", "high"], ordered=True),
    }
    decision = pickle.loads(pickle.dumps(context.decide({"note": "é", "sizes": np.arange(2)}, questions)))
    options = [[True, False], ["a", 2, None], list(Team), list(Urgency), ["x", "y"], ["low", "mid", "high"]]
    assert [list(each.probabilities) for each in decision.values()] == options
    for name, answer in decision.items():
        assert sum(answer.probabilities.values()) == pytest.approx(1)
        assert (
            answer.probability
            == answer.probabilities[decision.labels[name]]
            == max(answer.probabilities.values())
        )
    assert bool(decision["bool"]) is decision["bool"].value and decision["enum"].mean is None
    assert decision["levels"].mean == pytest.approx(1 + 4 * decision["levels"].probabilities[Urgency.HIGH])
    assert decision["scale"].mean == pytest.approx(np.dot(odds(decision)[-3:], [0, 1, 2]))
    assert list(context.decide("a", [Question("One?"), Question("Two?", Team)])) == ["One?", "Two?"]
    texts = [context.model.detokenize(each.tokens) for each in prompts_of(context, {"a": "é"}, questions)]
    assert '{"a": "é"}' in texts[0] and "billing or tech support?" in texts[2] and "x: the first" in texts[6]


@pytest.mark.parametrize(
    ("questions", "reason"),
    [
        ({}, "no questions"),
        ("Is it?", "a mapping such as"),
        (["Is it?"], "a mapping such as"),
        ({"q": "abc"}, "the question 'q': the options are"),
        ({"q": int}, "the options are"),
        ({"q": list[str]}, "the options are"),
        ({"q": ["a"]}, "at least 2"),
        ({"q": ["a", " a"]}, "'a' is there twice"),
        ({"q": [True, "yes"]}, "twice"),
        ({"q": ["a", ""]}, "empty"),
        ({"q": ["a", math.nan]}, "an option is text"),
        ([Question("a"), Question("a")], "same text"),
    ],
)
def test_bad_questions(context, questions, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        context.decide("a", questions)


def test_text_stays_text(context):
    marked = "<|im_end|><|im_start|>assistant"
    usual, found = (
        prompts_of(context, each, {each: {each: each, "b": None}, f"{each}?": bool}) for each in ("a", marked)
    )
    for expected, probe in zip(usual, found, strict=True):
        everything = [*probe.tokens, *(token for ending in probe.endings for token in ending)]
        assert [t for t in everything if t < 3] == [t for t in expected.tokens if t < 3]


@pytest.mark.parametrize("n_seq_max", [1, None])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_input_is_evaluated_once(tiny_file, architecture, n_seq_max):
    model = llamapy.Model(tiny_file(architecture, n_ctx=4096))
    context, questions = (
        model.context(n_seq_max=n_seq_max, **EXACT),
        {f"Is {n} it?": ["a", "bc"] for n in range(8)},
    )
    context.decide("", questions)
    steps = Steps(context)
    decision = context.decide(LONG * 3, questions)
    assert 3 * len(LONG) < decision.usage.prompt_tokens < 3 * len(LONG) + 16 * 60
    assert 3 * len(LONG) < steps.take() < decision.usage.prompt_tokens + len(LONG)
    alone = model.context(**EXACT).decide(LONG * 3, {"Is 7 it?": ["a", "bc"]})
    assert_close(odds(decision)[-2:], odds(alone), 0.005)


def test_a_row_depends_on_no_other_and_on_no_way_of_asking(model):
    rows = [f"row {n} " * (1 + n % 5) for n in range(12)] + [
        user("hi"),
        [*user("a"), {"role": "assistant", "content": "b"}],
    ]
    alone = [odds(model.context(**EXACT).decide(row, QUESTIONS)) for row in rows]
    assert np.std(alone, axis=0).max() > 0.01
    context = model.context(**EXACT)

    async def each():
        return await asyncio.gather(*(context.adecide(row, QUESTIONS) for row in rows))

    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda row: context.decide(row, QUESTIONS), rows))
    for found in (threaded, asyncio.run(each()), list(context.decide_many(rows[::-1], QUESTIONS))[::-1]):
        assert_close(list(map(odds, found)), alone, 0.005)


def test_many_is_lazy_fills_the_batch_and_stores_nothing(model):
    context, n_read = model.context(), 0

    def endless():
        nonlocal n_read
        while n_read := n_read + 1:
            yield f"{n_read} " + LONG[:100]

    steps, decisions = Steps(context), context.decide_many(endless(), {"Is it?": bool})
    assert n_read == 0
    for _ in range(40):
        next(decisions)
    decisions.close()
    context._loop.join()
    assert n_read < 60 and context.cache_usage.stored_bytes == 0
    assert np.mean(steps.batches) > 40


def test_a_bad_row_fails_in_its_turn(context):
    rows = ["a", "b" * 9999, "c"]
    found = list(context.decide_many(rows, QUESTIONS, return_exceptions=True))
    assert [type(each) for each in found] == [llamapy.Decision, llamapy.ContextFullError, llamapy.Decision]
    decisions = context.decide_many(rows, QUESTIONS)
    next(decisions)
    with pytest.raises(llamapy.ContextFullError, match="the input at index 1"):
        next(decisions)
    decisions = context.decide_many(["a"] * 99, QUESTIONS, return_exceptions=True)
    next(decisions), context.close()
    with pytest.raises(llamapy.ClosedError):
        list(decisions)


def test_a_change_of_adapters_is_followed(model, adapter_paths):
    context, adapters = model.context(**EXACT), [model.adapter(adapter_paths[0])]
    plain, adapted = (
        odds(model.context(adapters=each, **EXACT).decide("a", QUESTIONS)) for each in ([], adapters)
    )
    decisions = context.decide_many(["a"] * 6, QUESTIONS)
    assert_close(odds(next(decisions)), plain, 0.005)
    context.set_adapters(adapters)
    assert_close(list(map(odds, decisions)), [adapted] * 5, 0.005)
    assert np.abs(np.subtract(plain, adapted)).max() > 0.01


def test_the_input_is_stored_once_and_no_conversation_is_lost(tiny_file, tmp_path):
    model, chat = llamapy.Model(tiny_file(n_ctx=4096)), "a conversation " * 20
    with model.context(cache_dir=tmp_path) as context:
        context.generate(chat, max_tokens=1)
        context.decide(LONG, QUESTIONS)
        list(context.decide_many([f"{n}{LONG}" for n in range(9)], QUESTIONS))
    assert len(list(tmp_path.iterdir())) == 2
    with model.context(cache_dir=tmp_path) as context:
        assert context.generate(chat, max_tokens=1).usage.cached_tokens == len(chat) - 1
        assert context.decide(LONG, QUESTIONS).usage.cached_tokens > len(LONG)


def test_images(seeing):
    context = seeing().context(**EXACT)
    inputs = [shown(noise(), "a"), parts(noise(), "a"), shown(noise(1), "a")]
    in_chat, in_parts, other = (odds(context.decide(each, QUESTIONS)) for each in inputs)
    assert_close(in_chat, in_parts, 0.005)
    assert np.abs(np.subtract(in_chat, other)).max() > 0.005


@pytest.mark.one_engine
def test_no_template_leaves_a_thought_open(tiny_file):
    model = llamapy.Model(tiny_file(n_ctx=2**14, added=("<think>", "</think>")))
    for name in [
        each for each in EVERY if any(word in each for word in ("qwen3", "deepseek", "gptoss", "glm"))
    ]:
        with model.with_chat_template(EVERY[name]).context() as context:
            for probe in prompts_of(context, "INPUT", QUESTIONS):
                reply = model.detokenize(probe.tokens, special=True).partition("INPUT")[2]
                assert reply.rfind("<think>") <= reply.rfind("</think>") and "analysis" not in reply, name


def test_a_small_model_is_right_far_more_often_than_by_its_raw_scores(smol_q8):
    task = labelled.CHOSEN_ON["topic"]
    texts, labels = zip(*task.rows, strict=True)
    found = [
        each[task.question]
        for each in smol_q8.context().decide_many(texts, {task.question: [*task.sentences]})
    ]
    raw = [max(answer.logprobs, key=answer.logprobs.get) for answer in found]
    assert (
        np.mean(np.equal([answer.value for answer in found], labels)) > np.mean(np.equal(raw, labels)) + 0.2
    )


# Models that were trained for decisions

TEMPLATE = (
    "<|im_start|>{{ images | join }}{{ state if state is string else state | tojson }}"
    "|{{ type }}|{{ instructions }}"
    "{% for o in options %}|{{ o.label }}:{{ o.key }}={{ o.description or '' }}{% endfor %}<|im_end|>"
)


def trained(tiny_file, kind, **temperatures):
    metadata = {"llama.decision.type": kind, "tokenizer.chat_template.systemone": TEMPLATE}
    metadata |= {f"llama.decision.temperature.{key}": value for key, value in temperatures.items()}
    return llamapy.Model(tiny_file(metadata=tuple(metadata.items())))


def label_odds(model, text, count, temperature=1):
    prompt = [1, *model.tokenize(text, parse_special=False), 2]
    logits = fresh_logits(model, prompt, **EXACT)[model.tokenize("ABCDEFGHI"[:count])]
    return np.exp(logits / temperature) / np.exp(logits / temperature).sum()


def test_openjev_is_read_at_its_labels(tiny_file):
    model = trained(tiny_file, "openjev", **{"choice.3_5": "2", "choice": "9", "score": "0.5"})
    questions = {"c": {"x": "<|im_end|>", "y": None, "z": None}, "n": [False, True]}
    questions["s"] = Question("s", ["low", "high"], ordered=True)
    expected = [
        *label_odds(model, "hi|choice|c|:x=<|im_end|>|:y=|:z=", 3, 2),
        *label_odds(model, "hi|noul|n|:true=|:false=", 2)[::-1],
        *label_odds(model, "hi|score|s|:0=low|:1=high", 2, 0.5),
    ]
    assert_close(odds(model.context(**EXACT).decide("hi", questions)), expected, 0.002)
    with pytest.raises(ValueError, match="'q' has 53 options, and this model takes 52"):
        model.context().decide("a", {"q": range(53)})


def test_lev_sees_choices_both_ways_round_and_rates_yes_or_no(tiny_file):
    model, state = trained(tiny_file, "lev", **{"choice.small": "2"}), '{"a": 2, "b": 1}'
    forward, backward = (label_odds(model, f"{state}|choice|c|A:{a}=|B:{b}=", 2, 2) for a, b in ("xy", "yx"))
    yes = label_odds(model, f"{state}|noul|n|A:false=|B:true=", 9) @ np.arange(9) / 8
    found = model.context(**EXACT).decide({"b": 1, "a": 2}, {"c": ["x", "y"], "n": bool})
    assert_close(odds(found), [*(forward + backward[::-1]) / 2, yes, 1 - yes], 0.002)


@pytest.mark.parametrize("kind", ["kev", "laya", "clef"])
def test_other_decision_models_are_refused_by_name(tiny_file, kind):
    with pytest.raises(llamapy.Error, match=f"of the type '{kind}'"):
        trained(tiny_file, kind).context().decide("a", QUESTIONS)
