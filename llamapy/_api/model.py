"""A model: its weights, and the parent of contexts, embedders and adapters."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typing_extensions import Self, Unpack

from .._loading import hub_names
from .._loading.placement import is_fitted, warn_of_unused_gpu
from .._loading.placement_report import Placement, joined, placement_of, warn_of_cpu_layers
from .._loading.plan import PlannedContext, WeightOptions, plan_replicas
from .._loading.progress import ProgressOption, reporting
from .._prompt.chat import Chat
from .._prompt.decisions.trained_readout import check_decision_type
from .._prompt.encoder import Encoder
from .._prompt.formats.learn_thinking import Effort
from .._prompt.formats.reply_format import ReplyFormat, describe
from .._prompt.media.projection import Projection
from .._prompt.messages import Message
from .._prompt.prepare import Prompt, Room, prepare
from .._prompt.reply_spec import ChatOptions
from .._prompt.template import template_source
from .._prompt.tools import Tool
from .._safe.context_params import generates
from .._safe.gguf_file import GgufFile
from .._safe.handle import close_all
from .._safe.model import ModelHandle
from .._safe.projector import ProjectorError, ProjectorHandle, has_mtmd
from .._safe.sampler import all_defaults, check_sampling, stated_defaults, with_defaults
from .._safe.spans import Modality, for_users
from .._safe.threads import background
from .._safe.threads.background import Task
from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import NeedsConversionError
from .._util.files import StrPath, user_path
from .._util.options import INT32_MAX, Option, options_of, resolve, takes
from .adapter import Adapter
from .builder import check_reply
from .context import Context
from .draft import LoadedModel, asked_draft
from .embedder import Embedder, EmbedderOptions
from .inspection import previews_of
from .opening import ContextOptions
from .requests import GenerateOptions
from .store import pull_adapter
from .vocab import Vocab

_QUICK = 1  # seconds. A load shorter than this shows no bar.


@options_of("Model")
class ModelOptions(WeightOptions, total=False):
    """The keyword arguments of `Model`."""

    chat_template: Annotated[
        str | os.PathLike[str] | None,
        Option(None, "Jinja source, or a Path to it, to use in place of the file's template."),
    ]


class Model(LoadedModel):
    """The weights of a GGUF file, or of the shards that it is one of.

    `progress` is True for a bar, or a function of the fraction loaded, which cancels by returning False.
    Raises `FileNotFoundError`, `LoadError` and `DeviceError`. Methods raise `ClosedError` after `close`.
    """

    @takes(ModelOptions)
    def __init__(self, path: StrPath, *, progress: ProgressOption = None, **options: Unpack[ModelOptions]):
        checked, file = resolve(ModelOptions, options), _file_at(path)
        template = template_source(checked["chat_template"])
        warn_of_unused_gpu(checked)
        with reporting(progress, "Loading", _QUICK) as report:
            handles, vocab, projection = background.run(partial(_load, file, checked), report)
        self._replicas, handle = handles, handles[0]
        self._encoder = Encoder(vocab, handle.metadata, template, projection)

        self.path: Path = file.paths[0]
        self.metadata: Mapping[str, str] = MappingProxyType(handle.metadata)
        self.vocab = Vocab(handle, self._encoder.vocab)
        self.placement = _placement(handles, projection)
        self.modalities: tuple[Literal["text"] | Modality, ...] = (
            "text",
            *(projection.projector.modalities if projection else ()),
        )
        self.chat_template = self._encoder.source
        self.architecture, self.description = handle.architecture, handle.description
        self.n_params, self.size, self.n_vocab = handle.n_params, handle.size, len(self.vocab)
        self.n_ctx_train, self.n_swa = handle.n_ctx_train, handle.n_swa
        self.n_layer, self.n_embd, self.n_embd_out = handle.n_layer, handle.n_embd, handle.n_embd_out
        self.n_head, self.n_head_kv = handle.n_head, handle.n_head_kv
        self.rope_type, self.rope_freq_scale_train = handle.rope_type, handle.rope_freq_scale_train
        self.has_encoder, self.has_decoder = handle.has_encoder, handle.has_decoder
        self.is_recurrent, self.is_hybrid = handle.is_recurrent, handle.is_hybrid
        self.is_diffusion, self.labels = handle.is_diffusion, handle.labels
        self.generates = generates(handle)
        if not checked["vocab_only"] and is_fitted(checked):
            warn_of_cpu_layers(self.placement, not (checked["n_cpu_moe"] or checked["tensor_overrides"]))

    @classmethod
    @takes(ModelOptions)
    def from_pretrained(
        cls,
        repo_or_folder: StrPath,
        quant: str | None = None,
        *,
        revision: str | None = None,
        progress: ProgressOption = True,
        **options: Unpack[ModelOptions],
    ) -> Self:
        """Load from a Hugging Face repository, a folder or a GGUF file.

        A repository is "user/repo", "user/repo:QUANT" or its URL. Among GGUF files, `quant` picks by name, by
        default Q4_K_M. Llama, SmolVLM and BERT safetensors are converted to `quant`, by default "f16", once,
        and cached. A projector is loaded too, unless `mmproj` is given. With `vocab_only`, only a GGUF
        file's header is fetched. Raises as `Model` does.
        """
        checked = resolve(ModelOptions, options)  # before a long download
        if file := hub_names.local_file(repo_or_folder, quant, revision):
            return cls(file, progress=progress, **options)
        if checked["vocab_only"]:
            with suppress(NeedsConversionError), previews_of(repo_or_folder, quant, revision) as previews:
                preview = next(previews)
                vocabulary = cls(preview.path, **options)
                vocabulary.path = preview.label
                return vocabulary
        from .._loading import hub  # slow to import

        def open_files(path: Path, projector: Path | None) -> Any:
            if projector:
                try:
                    return cls(path, progress=progress, **options | {"mmproj": projector})
                except ProjectorError as error:
                    warnings.warn(f"the model will take only text: {error}", stacklevel=4)
            return cls(path, progress=progress, **options)

        finds_projector = checked["mmproj"] is None and not checked["vocab_only"] and has_mtmd()
        model: Self = hub.load(repo_or_folder, quant, revision, progress, finds_projector, open_files)
        return model

    def __repr__(self) -> str:
        return f"<llamapy.Model {self.path.name}{', closed' if self.closed else ''}>"

    if not TYPE_CHECKING:  # or a type checker would allow any name

        def __getattr__(self, name):
            owners = {"context": Context, "embedder": Embedder}
            owner = next(
                (key for key, kind in owners.items() if name[0] != "_" and hasattr(kind, name)), None
            )
            advice = f"; use model.{owner}().{name}" if owner else ""
            raise AttributeError(f"'Model' object has no attribute {name!r}{advice}", name=name, obj=self)

    @property
    def closed(self) -> bool:
        return self._handle.closed

    @property
    def reply_format(self) -> ReplyFormat:
        """How the model thinks and calls tools, as learned from its template. Raises `TemplateError`."""
        self._handle.check_open()
        return describe(self._encoder.dialect(with_tools=True).learned)

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """Turn text into token ids.

        `add_special` adds BOS and the like, if the model wants them. `parse_special` parses markers.
        """
        self._handle.check_open()
        return self._encoder.vocab.tokenize(text, bool(add_special), bool(parse_special))

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Return the text of these tokens, with control tokens' markers if `special`."""
        self._handle.check_open()
        return self._encoder.vocab.detokenize(self._encoder.vocab.check_all(tokens), bool(special))

    def chat_tokens(
        self,
        messages: Iterable[Message],
        tools: Iterable[Tool] | None = None,
        *,
        template_vars: Mapping[str, Any] | None = None,
        prefill: bool = False,
        reasoning_effort: Effort | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """Return the prompt of these messages, with -1 for media. Raises `TemplateError`.

        It ends by opening the assistant's reply, unless `add_generation_prompt` is False.
        """
        self._handle.check_open()
        effort = resolve(ChatOptions, {"reasoning_effort": reasoning_effort})["reasoning_effort"]
        chat = Chat(self._encoder, messages).offer(tools, template_vars, bool(prefill), effort)
        return for_users(chat.tokens() if add_generation_prompt or prefill else chat.transcript())

    @takes(GenerateOptions)
    def check_request(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> None:
        """Raise what `Context.generate` would for a mistake in this request. It works with `vocab_only`."""
        self._handle.check_open()
        checked, room = (
            resolve(GenerateOptions, with_defaults(options, stated_defaults(self.metadata))),
            Room(INT32_MAX),
        )
        prepared = prepare(self._encoder, prompt, checked, room, forces=True)
        check_reply(prepared.reply, checked)
        check_sampling(
            self._encoder.vocab, checked, room.limit, prepared.reply.syntax.stops, checked["logprobs"]
        )

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling options of a request that gives none: the file's own, and else the library's."""
        return all_defaults(self.metadata)

    def with_chat_template(self, template: str | os.PathLike[str] | None) -> Self:
        """Return another `Model` over the same weights, to be closed by itself.

        None is the file's own template.
        """
        source = template_source(resolve(ModelOptions, {"chat_template": template})["chat_template"])
        other, encoder = object.__new__(type(self)), self._encoder
        vars(other).update(vars(self))
        other._replicas = [handle.share() for handle in self._replicas]
        other._encoder = Encoder(encoder.vocab, self.metadata, source, encoder.projection)
        other.vocab, other.chat_template = Vocab(other._handle, encoder.vocab), other._encoder.source
        return other

    @takes(ContextOptions)
    def context(self, **options: Unpack[ContextOptions]) -> Context:
        """Open a new context over these weights. Raises `DeviceError` if it does not fit in memory."""
        if not self.generates:
            check_decision_type(self.metadata)
        return Context(self, resolve(ContextOptions, options))

    @takes(EmbedderOptions)
    def embedder(self, **options: Unpack[EmbedderOptions]) -> Embedder:
        """Open a new embedder, or reranker, over these weights. Raises `DeviceError` if it does not fit."""
        return Embedder(self._replicas, self._encoder.vocab, resolve(EmbedderOptions, options))

    def adapter(
        self, path: StrPath, *, revision: str | None = None, progress: ProgressOption = True
    ) -> Adapter:
        """Load a LoRA adapter: a GGUF file, a PEFT folder, or a hub repository of either.

        One from PEFT is converted once, and cached. Raises `FileNotFoundError` and `LoadError`.
        """
        self._handle.check_open()
        return Adapter(self._replicas, pull_adapter(path, self.path, revision=revision, progress=progress))

    def close(self) -> None:
        """Give up this reference. The weights are freed once their contexts and adapters are closed too."""
        close_all(self._replicas)


def planned_context(options: ModelOptions | None, given: Mapping[str, Any], replica: int) -> PlannedContext:
    """Return a replica's context, with the options `given`, and over them any that `fit_ctx` names."""
    fit_ctx = options and options["fit_ctx"]
    fitted = fit_ctx if isinstance(fit_ctx, Mapping) else {"n_ctx": fit_ctx} if fit_ctx else {}
    checked = resolve(ContextOptions, {**given, **fitted})
    return PlannedContext(checked, asked_draft(checked["draft"], bool(checked["hooks"]), replica))


def _file_at(path: StrPath) -> GgufFile:
    try:
        return GgufFile(user_path(path))
    except FileNotFoundError as error:
        if (
            not user_path(path).parent.exists()
            and isinstance(path, str)
            and hub_names.parse(path, None, None)
        ):
            advice = "No such file. For a name on the hub, use Model.from_pretrained"
            raise FileNotFoundError(error.errno, advice, path) from None
        raise


def _load(
    file: GgufFile, options: ModelOptions, task: Task
) -> tuple[list[ModelHandle], VocabHandle, Projection | None]:
    """Load every copy of the weights, and one projector. If any of that fails, all are freed."""
    plans, handles = plan_replicas(file, options, partial(planned_context, options, {})), list[ModelHandle]()
    try:
        for number, plan in enumerate(plans):
            plan.fit_host_memory()
            handles.append(ModelHandle(file, plan.layout, options, task.part(number, len(plans))))
        first, projector = handles[0], plans[0].projector
        vocab = VocabHandle(first)
        projection = Projection(ProjectorHandle(first, projector, options)) if projector else None
        if projection:
            projection.check(vocab, options["image_max_tokens"])
    except BaseException:
        close_all(handles)
        raise
    for handle in handles:
        handle.image_batch = first.image_batch
    return handles, vocab, projection


def _placement(handles: list[ModelHandle], projection: Projection | None) -> Placement:
    projector = (projection.projector.device, projection.projector.memory.weights) if projection else None
    return joined([placement_of(handles[0], projector), *(placement_of(each, None) for each in handles[1:])])
