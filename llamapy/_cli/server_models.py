"""How the server opens each file's weights in a process of their own, and the names over them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import llamapy

from .._wire.jobs import About, ServedModel
from .._wire.policy import FOR_CHATS, Policy
from . import inputs
from .server_workers import with_own_workers
from .settings import ModelSettings

_GROWING = 4096  # tokens that the fit allows for each of several names whose contexts grow
_LONGEST_EMBEDDED = 2048  # the default of an embedder
_SEPARATE_CACHES = 8  # the default of a context with kv_unified=False
_OF_A_NAME = ("chat_template", "fit_growth")


@dataclass(frozen=True)
class SharedFile:
    """One file, and the names that share its weights. It is sent to their process, and used there."""

    path: Path
    names: dict[str, ModelSettings]
    abouts: dict[str, About]
    device_names: dict[str, str]

    @property
    def _shared(self) -> ModelSettings:
        return next(iter(self.names.values()))

    @property
    def workers(self) -> list[str]:
        return inputs.workers(self._shared.rpc)

    @property
    def keeps_conversations(self) -> bool:
        return any("cache_dir" in settings.options for settings in self.names.values())

    def check_workers(self) -> None:
        inputs.connect(self._shared.rpc)

    def _planned_context(self, draft: llamapy.Model | None = None) -> dict[str, Any]:
        """Return the options of one context that takes as much memory as all the names' together."""
        options = self._shared.planned_context(draft)
        if len(self.names) > 1 and "fit_ctx" not in self._shared.options:
            options["n_ctx"] = sum(each.options.get("n_ctx") or _GROWING for each in self.names.values())
        return options

    def open(self) -> dict[str, ServedModel]:
        # The drafts come first, so that the model is fitted to the memory that they leave.
        by_draft = {settings.draft_model: settings for settings in self.names.values()}
        drafts = {source: settings.open_draft() for source, settings in by_draft.items()}
        weights = self._shared.open_model(fit_ctx=self._planned_context(drafts[self._shared.draft_model]))
        served = {}
        for name, settings in self.names.items():
            model = weights.with_chat_template(settings.options.get("chat_template"))
            served[name] = ServedModel(
                model,
                partial(_open_context, model, settings, drafts[settings.draft_model]),
                partial(_open_embedder, model, settings),
                Policy(settings.options_of(llamapy.GenerateOptions), settings.limits),
            )
        return served

    def has_room(self) -> bool:
        """Tell whether it fits in the free memory, with as many layers on GPUs as it would have alone."""
        options = self._shared.model_options() | self._planned_context()
        devices = llamapy.devices()
        uses_gpus = options.get("devices", any(device.kind in ("gpu", "igpu") for device in devices))
        if uses_gpus and options.get("n_gpu_layers", "auto") == "auto":
            options["n_gpu_layers"] = "all"
        try:
            needed = [llamapy.estimate(self.path, **options)]
            for source in filter(None, {settings.draft_model for settings in self.names.values()}):
                path = llamapy.pull(source, mmproj=False, progress=False)
                needed.append(llamapy.estimate(path, n_ctx=options.get("n_ctx")))
        except ValueError:  # loading it will tell, if this is more than an option that is not for it
            return True
        taken = {
            device: sum(each[device.name].total for each in needed if device.name in each)
            for device in devices
        }
        in_main_memory = sum(size for device, size in taken.items() if device.shares_memory)
        return all(
            (in_main_memory if d.shares_memory else size) <= d.memory_free
            for d, size in taken.items()
            if size
        )


@contextmanager
def _as_the_operators_mistake() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError) as error:  # or the client would be blamed
        raise llamapy.LoadError(str(error)) from None


def _open_context(
    model: llamapy.Model, settings: ModelSettings, draft: llamapy.Model | None
) -> llamapy.Context:
    with _as_the_operators_mistake():
        return settings.open_context(model, draft)


def _open_embedder(model: llamapy.Model, settings: ModelSettings) -> llamapy.Embedder:
    options = settings.options_of(llamapy.EmbedderOptions)
    if options.get("n_ctx"):  # it may be meant for all the models
        options["n_ctx"] = min(options["n_ctx"], model.n_ctx_train or options["n_ctx"])
    with _as_the_operators_mistake():
        return model.embedder(**options, adapters=settings.open_adapters(model))


def _about(path: Path, settings: ModelSettings) -> About:
    """Describe a model from its files. One that cannot be read is reported later, when it is loaded."""
    given = settings.options
    try:
        file, takes_images = llamapy.inspect(path), "image" in settings.modalities()
    except (llamapy.LoadError, OSError):
        return About(given.get("n_ctx"), True, False)
    trained = int(file.metadata.get(f"{file.architecture}.context_length", 0)) or None
    generates = f"{file.architecture}.pooling_type" not in file.metadata
    if not generates:
        longest = min(given.get("n_ctx") or _LONGEST_EMBEDDED, trained or _LONGEST_EMBEDDED)
    else:
        longest = given.get("n_ctx") or trained
        if longest and given.get("kv_unified") is False:
            longest //= given.get("n_seq_max") or _SEPARATE_CACHES
    return About(longest, generates, takes_images)


def _check_requests(name: str, settings: ModelSettings, path: Path) -> None:
    """Raise `ValueError` for a setting that would fail every request. It needs only the vocabulary."""
    options, template = settings.options_of(llamapy.GenerateOptions), settings.options.get("chat_template")
    if not (options or template):
        return
    try:
        vocabulary = llamapy.Model(path, vocab_only=True)
    except (llamapy.LoadError, OSError):
        return
    key = "chat_template"
    try:
        with vocabulary, vocabulary.with_chat_template(template) as model:
            if template:
                model.chat_tokens([{"role": "user", "content": "Hi."}])
            so_far: dict[str, Any] = {}
            for key in (each for each in options if each not in FOR_CHATS):
                so_far[key] = options[key]
                model.check_request([0], **so_far)
    except (llamapy.Error, TypeError, ValueError) as error:
        raise ValueError(f"models.{name}.{key}: {error}") from None


def _downloaded(name: str, settings: ModelSettings, path: Path) -> ModelSettings:
    """Fetch a name's draft and adapters, and return its settings with the files and folder to use."""
    if settings.draft_model:
        llamapy.pull(settings.draft_model, mmproj=False, progress=False)
    scales = settings.adapters or {}
    adapters = {str(llamapy.pull_adapter(source, path)): scale for source, scale in scales.items()}
    options = dict(settings.options)
    if options.get("cache_dir"):  # one name must not find another's conversations
        options["cache_dir"] = Path(options["cache_dir"], quote(name, safe="").replace(".", "%2E"))
    return replace(settings, adapters=adapters, options=options, api_key=None)


def recipes_for(names: Mapping[str, ModelSettings]) -> list[SharedFile]:
    """Download what is needed, and group the names that can share their weights."""
    groups: dict[object, SharedFile] = {}
    for name, given in names.items():
        path, (settings, device_names) = given.pull(), with_own_workers(given)
        _check_requests(name, settings, path)
        loading = [
            item for item in settings.options_of(llamapy.ModelOptions).items() if item[0] not in _OF_A_NAME
        ]
        recipe = groups.setdefault(
            (path.resolve(), settings.rpc, repr(sorted(loading))), SharedFile(path, {}, {}, device_names)
        )
        recipe.names[name], recipe.abouts[name] = (
            _downloaded(name, settings, path),
            _about(path, settings),
        )
    return list(groups.values())
