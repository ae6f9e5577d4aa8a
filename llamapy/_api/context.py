"""A context: one cache over a model's weights, and the calls that generate with it."""

import threading
from collections.abc import Generator, Iterable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

from typing_extensions import Unpack

from .._loop.commands import SetAdapters
from .._loop.outputs import GenerationOutput
from .._loop.replicas.control import Control
from .._loop.replicas.router import Requests, Router
from .._loop.results import CacheUsage, Completion, Score
from .._prompt.chat import Chat
from .._prompt.decisions.questions import Questions
from .._prompt.prepare import Prompt, Tokens, read, read_choices
from .._safe.context import Memory, summed, with_more
from .._util.files import StrPath
from .._util.options import rows, takes
from . import many, scoring, sequence
from .adapter import Adapter, Adapters, handles_of, scales_of
from .builder import RequestBuilder
from .closing import Closing
from .decisions import Decider, Decision
from .draft import LoadedModel
from .opening import ContextOptions, open_loops
from .requests import GenerateOptions, OtherOptions, Request
from .sequence_files import SequenceFiles
from .streams import AsyncStream, Stream

if TYPE_CHECKING:
    import llamapy

_T = TypeVar("_T")


class Context(Closing):
    """Generates and scores over one cache.

    It comes from `Model.context`. Calls from any threads and tasks are batched together, and reuse cached
    prefixes. On a model with replicas it has a cache on each, and its sizes are those of one.

    Every method raises `ClosedError` once the context is closed, even in mid-call.
    """

    def __init__(self, parent: LoadedModel, options: ContextOptions) -> None:
        model, encoder = parent._handle, parent._encoder
        scales = scales_of(options["adapters"], model.identity)
        self._loops, store, key = open_loops(parent, options)
        self._loop: Requests = Router(self._loops) if len(self._loops) > 1 else self._loops[0]
        self._control = Control(self._loops, store)
        self._parent: LoadedModel | None = parent
        self._encoder = encoder
        self._builder = RequestBuilder(self._loop, encoder, model.metadata, options["context_shift"])
        self._decider = Decider(self._loop, encoder, model.metadata)
        self._weights = model.identity
        self._files = SequenceFiles(self._loop, encoder, key)
        self._adapters: dict[Adapter, float] = {}
        self._changing_adapters = threading.RLock()
        try:
            if scales:
                self.set_adapters(scales)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<llamapy.Context n_ctx={self.n_ctx}{', closed' if self.closed else ''}>"

    @property
    def model(self) -> "llamapy.Model":
        """The model that opened this context."""
        parent = self._parent
        self._loop.check_open()
        return cast("llamapy.Model", parent)

    @property
    def n_ctx(self) -> int:
        """The most tokens that the context can hold, over all its requests.

        It may have yet to grow to that.
        """
        return self._loops[0].n_ctx

    @property
    def max_length(self) -> int:
        """The most tokens of one request, with its reply."""
        return self._loop.max_length

    def reachable_length(self) -> int:
        """Measure how much of `max_length` the memory that is free now would let a request have."""
        return min(loop.reachable_length() for loop in self._loops)

    @property
    def n_seq_max(self) -> int:
        return self._loops[0].n_seq_max

    @property
    def n_batch(self) -> int:
        return self._loop.context.n_batch

    @property
    def n_ubatch(self) -> int:
        return self._loop.context.n_ubatch

    @property
    def n_threads(self) -> int:
        """The CPU threads of the latest step."""
        return self._loop.context.n_threads

    @property
    def flash_attn(self) -> bool:
        """Whether flash attention is in effect."""
        return self._loop.context.flash_attn

    @property
    def memory(self) -> dict[str, Memory]:
        """What is held on each device now. Other contexts share the weights and the projector."""
        memory, projection = summed(loop.memory for loop in self._loops), self._encoder.projection
        if projection:
            return with_more(memory, projection.projector.device, projection.projector.memory)
        return memory

    @property
    def cache_usage(self) -> CacheUsage:
        """How full the cache is, and how often conversations have had to leave it."""
        each = [loop.usage for loop in self._loops]
        tokens, capacity = sum(usage.tokens for usage in each), sum(usage.capacity for usage in each)
        return CacheUsage(tokens, capacity, sum(usage.evictions for usage in each), each[0].stored_bytes)

    @property
    def adapters(self) -> dict[Adapter, float]:
        return self._adapters.copy()

    @property
    def closed(self) -> bool:
        return self._loops[0].closed

    @overload
    def generate(
        self, prompt: Prompt, *, schema: type[_T], **options: Unpack[OtherOptions]
    ) -> Completion[_T | None]: ...
    @overload
    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion[Any]: ...
    @takes(GenerateOptions)
    def generate(self, prompt: Prompt, **options: Any) -> Completion[Any]:
        """Continue text or token ids, or reply to messages.

        Raises `ContextFullError` for a prompt that can never fit, `TemplateError` and `GrammarError`.
        """
        output = self._builder.generation(prompt, self._builder.checked(options))
        self._loop.complete(output)
        return output.completion()

    @overload
    def stream(
        self, prompt: Prompt, *, run_ahead: bool = True, schema: type[_T], **options: Unpack[OtherOptions]
    ) -> Stream[_T | None]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, run_ahead: bool = True, **options: Unpack[GenerateOptions]
    ) -> Stream[Any]: ...
    @takes(GenerateOptions)
    def stream(self, prompt: Prompt, *, run_ahead: bool = True, **options: Any) -> Stream[Any]:
        """Generate in chunks, as they come. Closing or dropping the stream stops it.

        Without `run_ahead`, each later token is chosen only when it is read, so a reader can steer it.
        """
        checked = self._builder.checked(options)
        output = self._builder.generation(prompt, checked, streaming=True, is_paced=not run_ahead)
        return Stream(self._loop, output)

    @overload
    async def agenerate(
        self, prompt: Prompt, *, schema: type[_T], **options: Unpack[OtherOptions]
    ) -> Completion[_T | None]: ...
    @overload
    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion[Any]: ...
    @takes(GenerateOptions)
    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion[Any]:
        """Generate under asyncio. Cancelling the task stops it."""
        import asyncio

        output = await asyncio.to_thread(self._builder.generation, prompt, self._builder.checked(options))
        await self._loop.acomplete(output)
        return output.completion()

    @overload
    def astream(
        self, prompt: Prompt, *, schema: type[_T], **options: Unpack[OtherOptions]
    ) -> AsyncStream[_T | None]: ...
    @overload
    def astream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream[Any]: ...
    @takes(GenerateOptions)
    def astream(self, prompt: Prompt, **options: Any) -> AsyncStream[Any]:
        """Stream under asyncio: `async for chunk in context.astream(...)`."""
        checked = self._builder.checked(options)
        prepared = cache(partial(self._builder.generations, prompt, checked, streaming=True))
        return AsyncStream(self._loop, lambda seed: prepared()(seed), checked["seed"])

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
        schema: type[_T],
        **options: Unpack[OtherOptions],
    ) -> Generator[Completion[_T | None], None, None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Completion[Any], None, None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        progress: bool = False,
        return_exceptions: bool,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Completion[Any] | Exception, None, None]: ...
    @takes(GenerateOptions)
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        progress: bool = False,
        return_exceptions: bool = False,
        **options: Any,
    ) -> Generator[Completion[Any] | Exception, None, None]:
        """Generate for each prompt, batched, in input order. `prompts` is read lazily, and may be endless.

        A prompt's error names its index, and is raised in its turn, after the results before it. With
        `return_exceptions` it is yielded instead. `progress` shows a bar.
        """
        checked = self._builder.checked(options)
        if isinstance(prompts, str | Mapping | Request):
            raise TypeError(f"generate_many takes an iterable of prompts, not a {type(prompts).__name__}")

        def output_for(item: Prompt | Request) -> GenerationOutput:
            if isinstance(item, Request):
                return self._builder.generation(
                    item.prompt, self._builder.checked({**options, **item.options})
                )
            return self._builder.generation(item, checked)

        results = many.completions(self._loop, iter(rows(prompts)), output_for, bool(return_exceptions))
        return many.with_bar(results, prompts, "prompt") if progress else results

    def decide(self, input: Any, questions: Questions) -> Decision:
        """Answer questions about an input, with a probability for each option. The input is evaluated once.

        `input` is text, JSON data, an image or messages. `questions` maps each question to its options, as
        in `{"Is it spam?": bool}`, or each name to a `Question`. Raises `ContextFullError` and
        `TemplateError`.
        """
        return self._decider.asking(questions).decide(input)

    async def adecide(self, input: Any, questions: Questions) -> Decision:
        """Decide under asyncio. Cancelling the task stops it."""
        import asyncio

        return await (await asyncio.to_thread(self._decider.asking, questions)).adecide(input)

    @overload
    def decide_many(
        self,
        inputs: Iterable[Any],
        questions: Questions,
        *,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
    ) -> Generator[Decision, None, None]: ...
    @overload
    def decide_many(
        self, inputs: Iterable[Any], questions: Questions, *, progress: bool = False, return_exceptions: bool
    ) -> Generator[Decision | Exception, None, None]: ...
    def decide_many(
        self,
        inputs: Iterable[Any],
        questions: Questions,
        *,
        progress: bool = False,
        return_exceptions: bool = False,
    ) -> Generator[Decision | Exception, None, None]:
        """Decide for each input, batched, in input order. The rest is as for `generate_many`."""
        if isinstance(inputs, str):
            raise TypeError("decide_many takes an iterable of inputs, not a str")
        results = self._decider.asking(questions).decide_many(iter(rows(inputs)), bool(return_exceptions))
        return many.with_bar(results, inputs, "row") if progress else results

    def _scored_tokens(self, text: Prompt) -> list[int]:
        self._loop.check_open()
        content = read(self._encoder, text)
        return content.transcript() if isinstance(content, Chat) else content

    def score(self, text: Prompt, *, top: int = 0) -> Score:
        """Return the log-probability of each token after the first, and the `top` likeliest in its place.

        Raises `ContextFullError`.
        """
        tokens = self._scored_tokens(text)
        output = scoring.output_for(self._loop, tokens, top)
        self._loop.complete(output)
        return scoring.score_of(tokens, output.logprobs, top)

    async def ascore(self, text: Prompt, *, top: int = 0) -> Score:
        """Score under asyncio. Cancelling the task stops it."""
        import asyncio

        tokens = await asyncio.to_thread(self._scored_tokens, text)
        output = scoring.output_for(self._loop, tokens, top)
        await self._loop.acomplete(output)
        return scoring.score_of(tokens, output.logprobs, top)

    def score_choices(self, prompt: Prompt, choices: Iterable[str | Tokens], *, top: int = 0) -> list[Score]:
        """Score each continuation of `prompt`, on its own tokens only. The prompt is evaluated once.

        Text is tokenized whole, so a choice's first token may take in the prompt's end, such as a space.
        After messages, a choice is the start of the assistant's reply. Raises `ContextFullError`.
        """
        self._loop.check_open()
        if isinstance(choices, str):
            raise TypeError("score_choices takes a list of choices, not a str")
        tokens, endings = read_choices(self._encoder, prompt, rows(choices))
        return scoring.score_choices(self._loop, tokens, endings, top)

    def load(self, path: StrPath) -> sequence.Sequence:
        """Restore what `Sequence.save` wrote, recomputing it if its state does not fit this context.

        Raises `StateError`, `ContextFullError` and `OSError`, and then leaves the context as it was.
        """
        self._loop.check_open()
        return sequence.Sequence(self._loop.together(), self._builder, self._files, self._files.read(path))

    def sequence(self) -> sequence.Sequence:
        """Open a new empty sequence, to feed, fork, rewind and save."""
        self._loop.check_open()
        return sequence.Sequence(self._loop.together(), self._builder, self._files)

    def set_adapters(self, adapters: Adapters) -> None:
        """Use these adapters, or none. Waits for earlier requests to end, and evicts their conversations."""
        scales = scales_of(adapters, self._weights)
        handles = [handles_of(scales, number) for number in range(len(self._loops))]
        name = " ".join(sorted(f"{handle.fingerprint}*{scale}" for handle, scale in handles[0].items()))
        with self._changing_adapters:
            self._control.set_adapters([SetAdapters(each, name) for each in handles])
            self._adapters = scales

    def sleep(self) -> None:
        """Free the cache and its buffers, once earlier requests have ended.

        The conversations move to host memory, and the next request wakes the context. Either raises
        `DeviceError` if the memory is not free, and then nothing is lost.
        """
        self._control.sleep()

    def flush(self) -> None:
        """Write the conversations to any `cache_dir`, and wait for that, but for no running request.

        They are written anyway when they are evicted, and on `sleep` and `close`. This guards against a
        crash.
        """
        self._control.flush()

    def close(self) -> None:
        """Stop all requests, write the conversations to any `cache_dir`, and free the cache."""
        self._control.close()
        self._parent = None  # or a closed context would keep the weights
        self._adapters = {}
        for loop in self._loops:
            loop.context.turn.wait_for_cleanups()
