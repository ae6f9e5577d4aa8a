"""Loads a model's weights, and reads back what the engine says about them."""

import ctypes
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typing_extensions import TypedDict

from .. import native
from .._util.errors import Error, LoadError
from .._util.library import Line
from .._util.options import Option, integer, text
from .._util.wording import worded
from . import log, log_facts, process
from .devices import DeviceHandle
from .gguf_file import GgufFile
from .handle import Handle, required
from .threads import turns
from .threads.background import Report

if TYPE_CHECKING:
    from .._util.library import Pointer

SplitMode = Literal["none", "layer", "row", "tensor"]

CPU = "CPU"
_TENSOR_SPLIT = "Meta"  # how the name of its one virtual device begins
_OVERRIDE_BYTES = 127  # the struct holds 128, with the terminator
LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"


class LoadOptions(TypedDict, total=False):
    mmap: Annotated[
        bool | None,
        Option(None, "Map the file, instead of reading it into memory. By default, where that is better."),
    ]
    mlock: Annotated[bool, Option(False, "Keep the weights from being paged out.")]
    vocab_only: Annotated[bool, Option(False, "Load the vocabulary and metadata, but no weights.")]
    check_tensors: Annotated[bool, Option(False, "Refuse weights that hold NaN or infinity.")]
    kv_overrides: Annotated[
        Mapping[str, bool | int | float | str] | None,
        Option(None, "Metadata values to use in place of the file's."),
    ]


@dataclass(frozen=True)
class Layout:
    """Where to put the weights, already checked against the devices. The default is the CPU."""

    gpus: tuple[DeviceHandle, ...] = ()
    n_gpu_layers: int = 0
    shares: tuple[float, ...] = ()
    split_mode: SplitMode = "layer"
    main_gpu: int = 0
    overrides: Mapping[str, DeviceHandle] = field(default_factory=dict)  # by the tensor's name
    repacks: bool = True  # the CPU may rearrange weights for speed, in memory of its own
    may_map: bool = True  # the file, where `mmap` leaves that open
    loads_mtp: bool = True  # any layers for multi-token prediction

    @property
    def turn(self) -> turns.Turn:
        """The turn of a model with this layout, and of its contexts and adapters."""
        needed = [gpu.turn for gpu in self.gpus]
        if self.split_mode == "tensor":  # ggml keeps the virtual devices of all such splits in unguarded maps
            needed.append(turns.Turn(frozenset({_TENSOR_SPLIT})))
        return turns.together(needed)


class ModelHandle(Handle[native.llama_model]):
    """The weights, and the facts about them, which are read once. Raises `LoadError` and `DeviceError`."""

    what = "model"
    image_batch = 0  # the most tokens of an image, if its projector makes ones that must be seen at once

    def __init__(
        self, file: GgufFile, layout: Layout, options: LoadOptions, report: Report, dry: bool = False
    ):
        """Load the weights. With `dry`, the engine lays the weights out, but allocates and reads none."""
        if layout.gpus:
            process.claim_compute()
        self.file, self.layout, self.options = file, layout, options
        self.is_dry = dry
        self.identity = object()  # the same in every handle to these weights
        self.fingerprint = "" if dry or options["vocab_only"] else file.fingerprint()
        params = _params(file, layout, options, dry)
        self.has_mtp = file.has_mtp and layout.loads_mtp and native.llamapy_load_mtp(params)
        turn = layout.turn

        def on_progress(fraction: float, _user_data: object) -> bool:
            if not dry:
                turn.let_others_go()
            return report(fraction)

        params.progress_callback = native.llama_progress_callback(on_progress)
        paths = (ctypes.c_char_p * len(file.paths))(*map(os.fsencode, file.paths))
        with log.explained(LoadError, f"cannot load {file.paths[0]}") as lines:
            with process.setting_up(turn) if dry else process.loading(turn):
                super().__init__(
                    required(native.llama_model_load_from_splits(paths, len(paths), params)),
                    native.llama_model_free,
                    keep=[params],  # the model copies it, with the addresses of the arrays that it owns
                    turn=turn,
                )
            try:
                _check_honoured(options, lines)
                self._read_facts(lines)
                self._read_placement(lines)
            except BaseException:
                self.close()
                raise

    def _read_facts(self, lines: list[Line]) -> None:
        self.metadata: dict[str, str] = {
            self._string(native.llama_model_meta_key_by_index, index): self._string(
                native.llama_model_meta_val_str_by_index, index
            )
            for index in range(native.llama_model_meta_count(self.pointer))
        }
        for key, value in (self.options["kv_overrides"] or {}).items():
            self.metadata[key] = str(value).lower() if isinstance(value, bool) else str(value)
        self.architecture = self.metadata.get("general.architecture", "")
        strips = self.metadata.get(STRIP_ACCENTS_KEY, self.metadata.get(LOWERCASE_KEY)) != "false"
        self.strips_accents = self.file.is_wordpiece and strips
        self.description = self._string(native.llama_model_desc).strip()

        def size(ask: "Callable[[Pointer[native.llama_model]], int]", key: str) -> int:
            if not self.options["vocab_only"]:
                return ask(self.pointer)
            stated = self.metadata.get(f"{self.architecture}.{key}", "")  # the engine has not read these
            return int(stated) if stated.isdecimal() else 0

        self.n_ctx_train = size(native.llama_model_n_ctx_train, "context_length")
        self.n_embd = size(native.llama_model_n_embd, "embedding_length")
        self.n_embd_out = size(native.llama_model_n_embd_out, "embedding_length")
        self.n_layer = size(native.llama_model_n_layer, "block_count")
        self.n_head = size(native.llama_model_n_head, "attention.head_count")
        self.n_head_kv = size(native.llama_model_n_head_kv, "attention.head_count_kv")
        if self.options["vocab_only"] and f"{self.architecture}.attention.head_count_kv" not in self.metadata:
            self.n_head_kv = self.n_head
        self.n_swa = size(native.llama_model_n_swa, "attention.sliding_window")
        self.has_experts = bool(self.file.experts)
        self.n_params = native.llama_model_n_params(self.pointer)
        self.size = native.llama_model_size(self.pointer)
        self.rope_type = constant_name("LLAMA_ROPE_TYPE_", native.llama_model_rope_type(self.pointer))
        self.rope_freq_scale_train = native.llama_model_rope_freq_scale_train(self.pointer)
        self.has_encoder = native.llama_model_has_encoder(self.pointer)
        self.has_decoder = native.llama_model_has_decoder(self.pointer)
        self.is_recurrent = native.llama_model_is_recurrent(self.pointer)
        self.is_hybrid = native.llama_model_is_hybrid(self.pointer)
        self.is_diffusion = native.llama_model_is_diffusion(self.pointer)
        # Some architectures are never causal, whatever the file says.
        self.is_causal = all(match[1] == "1" for match in log_facts.CAUSAL.read(lines))
        self.n_cls_out = native.llama_model_n_cls_out(self.pointer)
        labels = (native.llama_model_cls_label(self.pointer, index) for index in range(self.n_cls_out))
        self.labels = tuple(label.decode(errors="replace") for label in labels if label)

    def _string(self, read: Callable[..., int], *arguments: int) -> str:
        buffer = ctypes.create_string_buffer(256)
        length = read(self.pointer, *arguments, buffer, len(buffer))
        if length >= len(buffer):
            buffer = ctypes.create_string_buffer(length + 1)
            read(self.pointer, *arguments, buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def _read_placement(self, lines: list[Line]) -> None:
        assigned = log_facts.LAYER_DEVICE.read(lines)
        self.layer_devices = tuple(self.device_of(match[1]) for match in assigned)
        self.device_bytes: dict[str, int] = {}
        for match in log_facts.WEIGHTS_BUFFER.read(lines):
            for device, share in self.shares_of(match[1]).items():
                size = round(share * float(match[2]) * 2**20)
                self.device_bytes[device] = self.device_bytes.get(device, 0) + size

    def shares_of(self, buffer: str) -> dict[str, float]:
        """Return each device's part of the size that the engine reports for this type of buffer.

        Under a tensor split, that size is the sum in a dry run, and otherwise that of the largest part.
        """
        if not buffer.startswith(_TENSOR_SPLIT):
            return {self.device_of(buffer): 1.0}
        shares = self.layout.shares
        whole = sum(shares) if self.is_dry else max(shares)
        return {gpu.name: share / whole for gpu, share in zip(self.layout.gpus, shares, strict=True)}

    def device_of(self, name: str) -> str:
        """Return the device behind a name that the engine gives to a device or to a type of buffer."""
        gpus = self.layout.gpus
        if name.startswith(_TENSOR_SPLIT):
            return "+".join(gpu.name for gpu in gpus)
        for gpu in gpus:
            if name == gpu.name or re.fullmatch(rf"{re.escape(gpu.buffer_name())}(_(?!Host)\w+)?", name):
                return gpu.name
        return CPU


def constant_name(prefix: str, value: int) -> str:
    """Spell an enum's value as a word: LLAMA_ROPE_TYPE_NEOX is "neox"."""
    names = (name for name, known in vars(native).items() if name.startswith(prefix) and known == value)
    return next(names, prefix + "unknown").removeprefix(prefix).lower()


def constant(prefix: str, word: str) -> int:
    return int(getattr(native, prefix + word.upper()))


def _terminated(kind: Any, items: Iterable[object]) -> Any:
    """Make an array with the zeroed last entry that the engine looks for."""
    items = list(items)
    return (kind * (len(items) + 1))(*items)


def _params(file: GgufFile, layout: Layout, options: LoadOptions, dry: bool) -> native.llama_model_params:
    params = native.llama_model_default_params()
    params.devices = _terminated(native.ggml_backend_dev_t, (gpu.pointer for gpu in layout.gpus))
    params.n_gpu_layers = layout.n_gpu_layers
    params.split_mode = constant("LLAMA_SPLIT_MODE_", layout.split_mode)
    params.main_gpu = layout.main_gpu
    if layout.shares:
        shares: Any = (ctypes.c_float * native.llama_max_devices())(*layout.shares)
        params.tensor_split = shares
    if layout.overrides:
        rows = (
            (_exact_pattern(name), native.ggml_backend_dev_buffer_type(to.pointer))
            for name, to in layout.overrides.items()
        )
        params.tensor_buft_overrides = _terminated(native.llama_model_tensor_buft_override, rows)
    overrides = dict(options["kv_overrides"] or {})
    if file.is_wordpiece:
        overrides.setdefault(STRIP_ACCENTS_KEY, False)  # the engine does it wrongly: see `accents.py`
    if overrides:
        pairs = (_kv_override(*pair) for pair in overrides.items())
        params.kv_overrides = _terminated(native.llama_model_kv_override, pairs)
    params.vocab_only, params.no_alloc = options["vocab_only"], dry
    params.check_tensors = options["check_tensors"] and not dry
    maps = layout.may_map if options["mmap"] is None else options["mmap"]
    native.llamapy_set_load_mode(
        params, maps and not dry, bool(options["mmap"]), options["mlock"] and not dry
    )
    params.use_extra_bufts = layout.repacks
    return params


def _exact_pattern(name: str) -> bytes:
    return ("^" + re.sub(r"\W", r"\\\g<0>", name) + "$").encode()


def _kv_override(key: str, value: object) -> native.llama_model_kv_override:
    def short(name: str, string: object) -> bytes:
        data = text(name, string).encode()
        if len(data) > _OVERRIDE_BYTES or b"\0" in data:
            raise ValueError(f"{name} must be at most {_OVERRIDE_BYTES} bytes, with no NUL")
        return data

    override, name = native.llama_model_kv_override(), f"kv_overrides[{key!r}]"
    override.key = short("a key of kv_overrides", key)
    if not key:
        raise ValueError("a key of kv_overrides is empty")
    if isinstance(value, bool):
        override.tag, override.val_bool = native.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
    elif isinstance(value, float):
        override.tag, override.val_f64 = native.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
    elif isinstance(value, str):
        override.tag, override.val_str = native.LLAMA_KV_OVERRIDE_TYPE_STR, short(name, value)
    else:
        override.tag, override.val_i64 = native.LLAMA_KV_OVERRIDE_TYPE_INT, integer(name, value, 0, 2**32 - 1)
    return override


def _check_honoured(options: LoadOptions, lines: list[Line]) -> None:
    """Refuse the options that the engine did not honour. It only warns about them, or says nothing."""
    if overrides := options["kv_overrides"]:
        used = {match[1] for match in log_facts.OVERRIDE_USED.read(lines)}
        if unused := [key for key in overrides if key not in used]:
            raise Error(
                f"the engine does not read {unused[0]!r} for this model, or wants another type of value"
            )
    if options["mlock"] and (refusals := log_facts.MLOCK_FAILED.read(lines)):
        raise Error(worded("`mlock=True` cannot be honoured: {}", refusals[0][0]))
