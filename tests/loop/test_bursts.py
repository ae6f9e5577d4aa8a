"""Several steps in one call to the shim give what the same steps give one by one."""

import threading

import pytest
from helpers import EXACT, GREEDY, Steps, assert_close, finish, fresh_logits, tokens, user

import llamapy
from llamapy._grammar.constraint import prepare_masks
from llamapy._loop import runner
from llamapy._loop.outputs import GenerationOutput
from llamapy._reply.guide import Guide
from llamapy._reply.parser import ReplyParser
from llamapy._safe.batch import MAX_STEPS, BatchHandle

pytestmark = pytest.mark.on_gpus

TOOL = {"name": "f", "parameters": {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}}
ONE_BY_ONE = {"logits_processor": lambda _tokens, logits: logits}


@pytest.fixture
def bursts(monkeypatch):
    """The length of each burst, with no limit on its time."""
    lengths, run = [], BatchHandle.sample

    def recording(*arguments):
        sampled = run(*arguments)
        lengths.append(len(sampled[0]) if sampled else 0)
        return sampled

    monkeypatch.setattr(runner, "BURST_SECONDS", 1e9)
    monkeypatch.setattr(BatchHandle, "sample", recording)
    return lengths


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mamba", "lfm2"])
def test_tokens_chunks_and_cache_are_the_same(tiny_file, bursts, architecture):
    model, prompt = llamapy.Model(tiny_file(architecture)), tokens(10)
    options = {"seed": 1, "max_tokens": 80, "ignore_eos": True, "repeat_penalty": 1.3}
    expected = list(model.context(draft=None).stream(prompt, **options, **ONE_BY_ONE))
    assert bursts == [1] * 80
    bursts.clear()

    context = model.context(draft=None)
    chunks = list(context.stream(prompt, **options))
    assert (bursts[0], max(bursts), sum(bursts)) == (1, MAX_STEPS, 80)
    assert [chunk.tokens for chunk in chunks] == [chunk.tokens for chunk in expected]

    whole = prompt + [token for chunk in chunks for token in chunk.tokens]
    assert_close(context.sequence().feed(whole).logits, fresh_logits(model, whole))
    assert context.generate([*whole, 5], max_tokens=1).usage.cached_tokens == len(whole)


def test_a_burst_ends_with_the_reply(reciting, bursts):
    reply = reciting(b"one", b" two", b" three", b" four", b" five").generate("a", temperature=0)
    assert (reply.text, reply.finish_reason) == ("one two three four five", "stop")
    assert max(bursts) > 1 and sum(bursts) == 6


def test_a_burst_ends_with_the_context(model, bursts):
    context = model.context(n_ctx=256)
    reply = context.generate(tokens(context.n_ctx - 20), max_tokens=1000, **GREEDY)
    assert (len(reply.tokens), reply.finish_reason) == (20, "length")
    assert max(bursts) > 1


def test_slow_steps_are_not_held_back(context, bursts, monkeypatch):
    monkeypatch.setattr(runner, "BURST_SECONDS", 0)
    context.generate("a", max_tokens=10, **GREEDY)
    assert bursts == [1] * 10


def test_a_new_request_ends_the_burst(context, bursts, monkeypatch):
    run, later = BatchHandle.sample, []

    def arriving(self, masks, steps, *others):
        if steps > 1 and not later:
            later.append(len(bursts))
            thread = threading.Thread(target=lambda: later.append(context.stream("b", max_tokens=1)))
            thread.start()
            thread.join()
        return run(self, masks, steps, *others)

    monkeypatch.setattr(BatchHandle, "sample", arriving)
    context.generate("a", max_tokens=100, **GREEDY)
    assert bursts[later[0]] == 1 < max(bursts)


@pytest.mark.parametrize("stop", [" three", "o th", ["never", "hr"]], ids=str)
def test_a_burst_ends_at_a_stop_string(reciting, bursts, stop):
    reply = reciting(b"one", b" two", b" three", b" four", b" five").generate("a", temperature=0, stop=stop)
    assert (len(reply.tokens), reply.finish_reason) == (3, "stop")
    assert bursts == [1, 2]


OPTIONS = [{}, {"stop": "never said"}, {"logprobs": 2}, {"repeat_penalty": 1.2}, {"top_k": 0}, ONE_BY_ONE]
OPTIONS += [{"regex": "[a-z]*", "ignore_eos": False, "logit_bias": {0: -100, 2: -100}}]


@pytest.mark.cpu_only  # the samplers run there, and need the same logits to the last bit
def test_no_option_changes_its_neighbours_tokens(tiny_file, bursts):
    context = llamapy.Model(tiny_file(filler=30_000)).context(n_threads=2, **EXACT)  # sampled in parallel
    requests = [
        {"seed": 1, "max_tokens": 60, "ignore_eos": True, "cache_prompt": False} | each for each in OPTIONS
    ]
    alone = [context.generate(tokens(5), **each) for each in requests]
    steps = Steps(context).hold()
    streams = [context.stream(tokens(5), **each) for each in requests]
    steps.release()
    together = list(map(finish, streams))
    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone]
    assert [each.top.keys() for each in together[2].logprobs] == [
        each.top.keys() for each in alone[2].logprobs
    ]
    assert max(steps.batches) >= len(OPTIONS)


@pytest.mark.parametrize("options", OPTIONS[:5], ids=str)
def test_plain_options_need_no_python_between_steps(model, bursts, options):
    model.context(draft=None).generate("a", max_tokens=60, seed=1, ignore_eos=True, **options)
    assert max(bursts) == MAX_STEPS


def test_masks_and_text_are_made_while_a_gpu_works(context, monkeypatch):
    events = []

    def record(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (events.append(name), method(*given))[1])

    for owner, name in [
        (BatchHandle, "launch"),
        (BatchHandle, "sample"),
        (Guide, "mask"),
        (GenerationOutput, "add"),
    ]:
        record(owner, name)
    monkeypatch.setattr(runner, "BURST_SECONDS", 0)
    monkeypatch.setattr(context._loop.context, "on_gpu", True)
    context.generate("a", max_tokens=6, regex="[a-z]{9}")
    assert "launch add mask sample launch add mask sample" in " ".join(events)


def test_a_guided_reply_is_parsed_once(model, context, monkeypatch):
    fed, feed = [], ReplyParser.feed
    context.generate(user("a"), tools=[TOOL], max_tokens=1)  # learning the template parses too
    monkeypatch.setattr(ReplyParser, "feed", lambda *given: (fed.append(given[2]), feed(*given))[1])
    no_blanks = {model.tokenize(blank, add_special=False)[0]: -20 for blank in " \t\r\n"}  # or they fill it
    reply = context.generate(
        user("a"), tools=[TOOL], tool_choice="required", max_tokens=200, logit_bias=no_blanks, seed=1
    )
    assert reply.tool_calls and fed == reply.tokens


def test_tools_cost_no_steps_until_a_call_opens(tiny_file, bursts):
    words = tuple(b" w%d" % n for n in range(40))
    script = (*words, b"<tool", b"_call>", b'\n{"name": "f", "arguments": {"on": true}}\n', b"</tool_call>")
    context = llamapy.Model(tiny_file(script=script, n_ctx=1024)).context()
    reply = context.generate(user("a"), tools=[TOOL], temperature=0)
    assert (reply.text, reply.tool_calls) == (b"".join(words).decode(), [llamapy.ToolCall("f", {"on": True})])
    assert max(bursts) == MAX_STEPS and len(bursts) < 15


def test_masks_made_together_are_those_made_alone(model, monkeypatch):
    requests = [llamapy.Request("a", regex=f"[{letter}-z]{{20}}", seed=1) for letter in "aflqx"]
    context, together = model.context(**EXACT), []
    expected = [reply.text for reply in context.generate_many(requests)]
    monkeypatch.setattr(runner, "_WORTH_SHARING", 1)
    monkeypatch.setattr(
        runner, "prepare_masks", lambda each: (together.append(len(each)), prepare_masks(each))
    )
    assert [reply.text for reply in context.generate_many(requests)] == expected
    assert max(together) > 1
