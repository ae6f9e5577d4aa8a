"""Any order of closing is safe. What could end the process runs in a process of its own."""

import itertools

import pytest
from helpers import MAPPED, script, windows_lacks

import llamapy

# On a tiny model this goes on for long enough to be interrupted.
ENDLESS = """
model = llamapy.Model(path)
context = model.context(context_shift=True)
endless = dict(ignore_eos=True, max_tokens=10**9)
"""


def test_contexts_outlive_their_model(path):
    source = f"""
        import pytest
        {MAPPED}
        model = llamapy.Model(path)
        first, second = model.context(), model.context()
        chat = [dict(role="user", content="hi")]
        model.close()
        model.close()
        for use in (model.context, model.embedder, lambda: model.tokenize("a"), lambda: model.vocab.text(5)):
            with pytest.raises(llamapy.ClosedError):
                use()
        expected = first.generate(chat, seed=1, regex="[a-z]{{9}}").text
        first.close()
        assert second.generate(chat, seed=1, regex="[a-z]{{9}}").text == expected and mapped(path)
        second.close()
        assert not mapped(path)
    """
    script(source, path)


def test_every_order_of_closing_and_dropping(path, adapter_paths):
    source = """
        import itertools, time
        from llamapy._safe.handle import live_allocations
        for turn, order in enumerate(itertools.permutations(range(6))):
            if turn % int(sys.argv[3]):
                continue
            model = llamapy.Model(path)
            adapter = model.adapter(sys.argv[2])
            context = model.context(adapters=[adapter], n_ctx=64)
            sequence = context.sequence().feed("abc")
            logits, copy = sequence.logits, sequence.logits.copy()
            owners = [model, adapter, context, sequence, context.stream("a"), model.embedder(n_ctx=8)]
            del model, adapter, context, sequence
            for step, index in enumerate(order):
                if turn >> step & 1:
                    owners[index].close()
                owners[index] = None
            assert (logits == copy).all()
        deadline = time.time() + 60
        while live_allocations():
            assert time.time() < deadline, live_allocations()
            time.sleep(0.05)
    """
    script(source, path, adapter_paths[0], 7)


def test_a_finalizer_in_a_garbage_cycle_finds_freed_memory_closed(path):
    """The collector frees a cycle's native memory first, and only then runs its finalizers."""
    source = """
        import gc
        class Owner:
            def __del__(self):
                seen.append(self.context._loop._owner.batch.closed)  # which closing would write to
                self.context.close()
        owner, seen = Owner(), []
        owner.context, owner.cycle = llamapy.Model(path).context(), owner
        del owner
        gc.collect()
        assert seen == [True], seen
    """
    script(source, path)


@pytest.mark.parametrize("sleeps", [False, True])
def test_a_context_in_a_garbage_cycle_still_writes_its_conversations(path, adapter_paths, tmp_path, sleeps):
    source = f"""
        import gc, os, shutil, time
        from llamapy._safe.handle import live_allocations
        model = llamapy.Model(path)
        cycle = [model.context(cache_dir=sys.argv[2], adapters=[model.adapter(sys.argv[3])])]
        cycle[0].generate([5] * 80, max_tokens=1)
        if {sleeps}:
            cycle[0].sleep()
            shutil.rmtree(sys.argv[2])
        cycle[0]._loop.join()
        cycle.append(cycle)
        del model, cycle
        while live_allocations():
            gc.collect()
            time.sleep(0.01)
        assert len(os.listdir(sys.argv[2])) == 1
    """
    script(source, path, tmp_path / "kept", adapter_paths[0], env={"MALLOC_PERTURB_": "165"}, timeout=200)


def test_use_after_close(model, tmp_path):
    context, embedder = model.context(), model.embedder()
    sequence, stream = context.sequence().feed("a"), context.stream("a")
    sequence.save(tmp_path / "s")
    for _ in range(2):
        context.close()
        embedder.close()
    uses = [context.sequence, sequence.fork, sequence.generate, sequence.stream, lambda: sequence.logits]
    uses += [lambda: next(stream), lambda: sequence.rewind(1), lambda: context.set_adapters(None)]
    uses += [lambda: context.load(tmp_path / "s"), lambda: sequence.save(tmp_path / "s")]
    methods = (
        context.generate,
        context.stream,
        context.astream,
        context.score,
        sequence.feed,
        embedder.embed,
    )
    for use in [*uses, *(lambda method=method: method("ab") for method in methods)]:
        with pytest.raises(llamapy.ClosedError):
            use()


@pytest.mark.parametrize(
    "call",
    [
        "list(context.stream('a', **endless))",
        "context.generate('a', **endless)",
        "asyncio.run(context.agenerate('a', **endless))",
        "list(context.generate_many(itertools.repeat('a'), **endless))",
        "[embedder.embed(['abc'] * 500) for _ in itertools.count()]",
    ],
)
def test_close_from_another_thread_in_mid_call(path, call):
    source = f"""
import asyncio, itertools, threading, pytest
for turn in range(10):
    {ENDLESS.strip().replace(chr(10), "; ")}
    embedder = model.embedder()
    closers = [threading.Timer(turn / 200, owner.close) for owner in (model, context, context, embedder)]
    [closer.start() for closer in closers]
    with pytest.raises(llamapy.ClosedError):
        {call}
    [closer.join() for closer in closers]
"""
    script(source, path)


def test_a_model_closed_while_others_use_it(path):
    source = """
        import contextlib, threading
        def use(model, method):
            with contextlib.suppress(llamapy.ClosedError):
                while True:
                    method(model)
        methods = [lambda m: m.context().generate("a", max_tokens=2), lambda m: m.tokenize("a" * 500),
                   lambda m: m.chat_tokens([{"role": "user", "content": "a"}]),
                   lambda m: m.embedder().embed("a")]
        for turn in range(20):
            model = llamapy.Model(path)
            threads = [threading.Thread(target=use, args=(model, method)) for method in methods]
            threads.append(threading.Timer(turn / 500, model.close))
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
    """
    script(source, path)


@pytest.mark.parametrize(
    ("held", "ending"),
    list(itertools.product(["globals", "cycle", "daemons"], [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])),
    ids=str,
)
def test_exit_with_everything_open(path, held, ending):
    source = (
        ENDLESS + "stream = context.stream('a', **endless); next(stream); sequence = context.sequence()\n"
    )
    if held == "cycle":
        source += "cycle = [model, context, stream]; cycle.append(cycle); del model, context, stream, cycle\n"
    if held == "daemons":
        source += """
import threading, time
def forever(work):
    while True:
        work()
embedder = model.embedder()
load, embed = lambda: llamapy.Model(path), lambda: embedder.embed(["a"] * 99)
for work in (lambda: context.generate("b", **endless), embed, load):
    threading.Thread(target=forever, args=(work,), daemon=True).start()
time.sleep(0.2)
"""
    done = script(source + ending[0], path, status=ending[1])
    assert done.stderr.count("Traceback") == (ending[1] == 1)
    assert done.stderr.splitlines()[-1:] in ([], ["ZeroDivisionError: division by zero"])


def test_exit_handlers_can_still_generate(path):
    source = """
        import atexit
        context = llamapy.Model(path).context()
        context.generate("a", max_tokens=1)
        def last():
            try:
                print(len(context.generate("a", max_tokens=2, ignore_eos=True).tokens))
            except llamapy.Error as error:  # Python 3.12 starts no thread at exit
                print(2 if "cannot start a thread" in str(error) else error)
        atexit.register(last)
    """
    assert script(source, path).stdout == "2\n"


def test_ctrl_c_stops_a_long_prompt(smol):
    """The hook sends the signal in the first layer of a batch, and shows that its last never runs."""
    source = """
        import signal, time, pytest
        seen = []
        def hook(name, values):
            seen.append((name, len(values)))
            if len(seen) == 1:
                signal.raise_signal(signal.SIGINT)
                time.sleep(1)
        context = llamapy.Model(path).context(hooks={"l_out-0": hook, "l_out-28": hook}, n_ubatch=512)
        with pytest.raises(KeyboardInterrupt):
            context.generate(list(range(100, 4000)))
        assert context.generate("The capital of France is", temperature=0, max_tokens=1).text == " Paris"
        assert seen == [("l_out-0", 512), ("l_out-0", 5), ("l_out-28", 5)], seen
    """
    script(source, smol.path)


def test_ctrl_c_stops_a_load_and_an_embedding(path):
    source = """
        import signal, time, pytest
        from llamapy._safe.handle import live_allocations
        def interrupt(_):
            signal.raise_signal(signal.SIGINT)
            time.sleep(5)
        with pytest.raises(KeyboardInterrupt):
            llamapy.Model(path, progress=interrupt)
        assert live_allocations() == 0
        embedder = llamapy.Model(path).embedder()
        with pytest.raises(KeyboardInterrupt):
            embedder.embed(["abc"] * 20000, progress=interrupt)
        assert embedder.embed("abc").any()
    """
    script(source, path)


@windows_lacks("fork")
def test_a_forked_child_gets_an_error_and_the_parent_goes_on(path):
    source = """
import os, pytest, warnings
warnings.simplefilter("ignore", DeprecationWarning)
stream = context.stream("a", **endless)
next(stream)
if os.fork() == 0:
    for use in (model.context, lambda: context.generate("a"), lambda: list(stream)):
        with pytest.raises(llamapy.Error, match="spawn"):
            use()
    assert model.tokenize("a")
    context.close()
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
assert context.generate("a", max_tokens=1, ignore_eos=True).tokens
"""
    script(ENDLESS + source, path)


@windows_lacks("fork")
def test_a_fork_before_any_computing_works(path):
    source = """
        import os
        model = llamapy.Model(path)
        if os.fork() == 0:
            print(len(model.context().generate("a", max_tokens=3, ignore_eos=True).tokens))
        else:
            assert os.wait()[1] == 0
    """
    assert script(source, path).stdout == "3\n"


ROUNDS = {
    "model": "m = llamapy.Model(path); c = m.context(); c.generate('a', max_tokens=4); m.close(); c.close()",
    "context": "c = model.context(); c.generate('a', max_tokens=2); c.close()",
    "sampler": "context.generate('a', max_tokens=2, dry_multiplier=1, logit_bias={5: 1}, regex='a+')",
    "sequence": "context.sequence().feed('abc').fork().generate(max_tokens=2)",
    "adapter": "context.set_adapters([model.adapter(sys.argv[2])]); context.set_adapters([])",
    "embedder": "e = model.embedder(); e.embed(['a', 'b']); e.close()",
    "header": "llamapy.estimate(path)",
}


@pytest.mark.parametrize("kind", ROUNDS)
def test_nothing_leaks_with_the_collector_off(path, adapter_paths, kind):
    source = f"""
        import ctypes, gc, psutil
        from llamapy._safe.handle import live_allocations
        gc.disable()
        model = llamapy.Model(path)
        context = model.context()
        def rounds(count):
            for _ in range(count):
                {ROUNDS[kind]}
            if sys.platform == "linux":  # or freed pages would count, some MiB more or less each time
                ctypes.CDLL(None).malloc_trim(0)
            return psutil.Process().memory_info().rss / 2**20, live_allocations()
        (before, handles), (after, handles_after) = rounds(100), rounds(200)
        assert handles_after == handles == 3, (handles, handles_after)
        assert after - before < 4, (before, after)
        context.close()
        model.close()
        {MAPPED}
        assert not mapped(path)
    """
    script(source, path, adapter_paths[0])
