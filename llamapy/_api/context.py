"""A context: one cache over a model's weights, and the calls that generate with it."""

import threading
from collections.abc import Generator, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Annotated

from typing_extensions import Unpack

from .._files import StrPath
from .._loop.driver import Driver
from .._loop.generation import Generation
from .._loop.jobs import Change, Evaluation, Scoring
from .._loop.results import Completion, Score
from .._options import Option, resolve, takes
from .._safe.context import STATE_VERSION, Memory
from .._safe.context_params import ROPE_OPTIONS, CacheOptions, for_generation
from .._safe.devices import engine
from .._safe.hooks import Hook, Hooks
from .._safe.model import ModelHandle
from . import sequence, streams
from .adapter import Adapter, Adapters, handles_of, scales_of
from .closing import Closing
from .fitting import open_context
from .prompts import Chat, Prompt, Prompts
from .requests import GenerateOptions, check_fits, make_request
from .streams import AsyncStream, Stream


class ContextOptions(CacheOptions, total=False):
    """The keyword arguments of `Model.context`."""

    context_shift: Annotated[
        bool,
        Option(False, "When a request outgrows the context, drop its oldest turns, not its system prompt."),
    ]
    adapters: Annotated[
        Mapping[Adapter, float] | Sequence[Adapter] | None,
        Option(None, "LoRA adapters, with or without scales."),
    ]
    hooks: Annotated[
        Mapping[str, Hook] | None,
        Option(
            None, "Patterns such as l_out-*, and functions to call with each such tensor's name and values."
        ),
    ]


class Context(Closing):
    """From `Model.context`. Calls from any threads and tasks are batched together, and reuse cached prefixes.

    Every method raises `ClosedError` once the context is closed, even in mid-call.
    """

    def __init__(self, model: ModelHandle, prompts: Prompts, options: ContextOptions) -> None:
        scales = scales_of(options["adapters"], model.identity)
        params = for_generation(model, options)
        hooks = Hooks(options["hooks"]) if options["hooks"] else None
        if hooks:
            hooks.install(params)
        handle = open_context(model, params)
        self._driver = Driver(handle, options["n_threads"], hooks)
        self._prompts, self._weights, self._shift = prompts, model.identity, options["context_shift"]
        self._adapters: dict[Adapter, float] = {}
        self._changing = threading.RLock()
        setting = _setting(model, options, handle.flash_attn)
        self._home = sequence.Home(self._driver, prompts, bytes.fromhex(model.fingerprint), setting)
        try:
            if hooks:
                trial = Evaluation([0])
                trial.keeps_cache = False
                self._driver.complete(trial)
                hooks.check_patterns()
                hooks.enabled = True
            if scales:
                self.set_adapters(scales)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<llamapy.Context n_ctx={self.n_ctx}{', closed' if self.closed else ''}>"

    @property
    def n_ctx(self) -> int:
        return self._driver.context.n_ctx

    @property
    def n_seq_max(self) -> int:
        return self._driver.context.n_seq_max

    @property
    def n_batch(self) -> int:
        return self._driver.context.n_batch

    @property
    def n_ubatch(self) -> int:
        return self._driver.context.n_ubatch

    @property
    def n_threads(self) -> int:
        """The CPU threads of the latest step."""
        return self._driver.context.n_threads

    @property
    def flash_attn(self) -> bool:
        """Whether flash attention is in effect."""
        return self._driver.context.flash_attn

    @property
    def memory(self) -> dict[str, Memory]:
        """What the engine has allocated on each device. The weights are shared with other contexts."""
        return self._driver.context.memory.copy()

    @property
    def adapters(self) -> dict[Adapter, float]:
        return self._adapters.copy()

    @property
    def closed(self) -> bool:
        return self._driver.closed

    def _checked(self, options: GenerateOptions) -> GenerateOptions:
        self._driver.check_open()
        return resolve(GenerateOptions, options)

    def _generation(self, prompt: Prompt, options: GenerateOptions, streaming: bool = False) -> Generation:
        limit, prompts = self._driver.context.max_length, self._prompts
        request = make_request(prompts, prompts.read(prompt), options, limit, self._shift)
        return Generation(request, prompts.vocab, streaming)

    @takes(GenerateOptions)
    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Continue text or token ids, or reply to messages.

        Raises `ContextFullError` for a prompt that can never fit, `TemplateError` and `GrammarError`.
        """
        job = self._generation(prompt, self._checked(options))
        self._driver.complete(job)
        return job.completion()

    @takes(GenerateOptions)
    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """`generate`, in chunks as they come. Closing or dropping the stream stops it."""
        return Stream(self._driver, self._generation(prompt, self._checked(options), streaming=True))

    @takes(GenerateOptions)
    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """`generate` for asyncio. Cancelling the task stops it."""
        return await streams.complete(self._driver, partial(self._generation, prompt, self._checked(options)))

    @takes(GenerateOptions)
    def astream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream:
        """`stream` for asyncio: `async for chunk in context.astream(...)`."""
        return AsyncStream(self._driver, partial(self._generation, prompt, self._checked(options), True))

    @takes(GenerateOptions)
    def generate_many(
        self, prompts: Iterable[Prompt], *, progress: bool = False, **options: Unpack[GenerateOptions]
    ) -> Generator[Completion, None, None]:
        """`generate` for each prompt, batched, in input order. `prompts` is read lazily, and may be endless.

        A prompt's error is raised in its turn, after the results before it. `progress` shows a bar.
        """
        checked = self._checked(options)
        if isinstance(prompts, str | Mapping):
            raise TypeError(f"generate_many takes an iterable of prompts, not a {type(prompts).__name__}")
        results = streams.in_order(self._driver, (self._generation(prompt, checked) for prompt in prompts))
        return (
            _with_bar(results, len(prompts) if isinstance(prompts, Sized) else None) if progress else results
        )

    def score(self, text: Prompt) -> Score:
        """The log-probability of each token after the first. Raises `ContextFullError`."""
        self._driver.check_open()
        read = self._prompts.read(text)
        tokens = read.tokens() if isinstance(read, Chat) else read
        if len(tokens) < 2:
            raise ValueError(f"scoring needs at least 2 tokens, and the text has {len(tokens)}")
        check_fits(len(tokens), self._driver.context.max_length, "text")
        self._driver.complete(job := Scoring(tokens))
        return Score(tokens, job.logprobs)

    def load(self, path: StrPath) -> sequence.Sequence:
        """Restore what `Sequence.save` wrote, recomputing it if its state does not fit this context.

        Raises `StateError`, `ContextFullError` and `OSError`, and then leaves the context as it was.
        """
        return sequence.load(self._home, path)

    def sequence(self) -> sequence.Sequence:
        """A new empty sequence, to feed, fork, rewind and save."""
        self._driver.check_open()
        return sequence.Sequence(self._home)

    def set_adapters(self, adapters: Adapters) -> None:
        """Use these adapters, or none. Waits for earlier requests to end, and empties the cache."""
        scales = scales_of(adapters, self._weights)
        handles = handles_of(scales)
        with self._changing:
            self._driver.complete(Change(lambda context: context.set_adapters(handles)))
            self._adapters = scales

    def close(self) -> None:
        """Stop all requests, and free the cache."""
        self._driver.close()
        self._adapters = {}


def _setting(model: ModelHandle, options: ContextOptions, flash_attn: bool) -> str:
    """All that a cached state depends on, besides the weights and the adapters."""
    shape = sorted(item for item in model.metadata.items() if item[0].startswith(f"{model.architecture}."))
    chosen = [dict(options)[name] for name in ("type_k", "type_v", *ROPE_OPTIONS)]
    return repr([engine().version, STATE_VERSION, shape, chosen, flash_attn])


def _with_bar(
    results: Generator[Completion, None, None], total: int | None
) -> Generator[Completion, None, None]:
    from tqdm.auto import tqdm

    yield from tqdm(results, total=total, unit="prompt")
