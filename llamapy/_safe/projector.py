"""A projector, which turns images and sounds into embeddings for its model, through the engine's libmtmd."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from .. import native
from .._util import host
from .._util.errors import DeviceError, Error, LoadError
from .._util.options import Option
from .._util.wording import worded
from . import log, process
from .context import Memory
from .devices import DeviceHandle, local
from .gguf_file import GgufFile
from .handle import Handle, borrow, required
from .model import CPU, Layout, ModelHandle
from .spans import Encoded, Modality, Shape
from .threads.turns import Turn

if TYPE_CHECKING:
    from .._util.library import Pointer

NO_MTMD = "this llama.cpp was built without libmtmd, so it takes no images or audio; see docs/installation.md"


class ProjectorOptions(TypedDict, total=False):
    mmproj: Annotated[
        str | os.PathLike[str] | bool | None,
        Option(
            None,
            "The projector's file, for images and audio. from_pretrained finds it, unless this is False.",
        ),
    ]
    mmproj_offload: Annotated[bool, Option(True, "Put the projector on the first GPU that has layers.")]
    mmproj_threads: Annotated[
        int | None, Option(None, "The projector's CPU threads. By default one for each core.", 1, 512)
    ]
    image_max_tokens: Annotated[
        int | None,
        Option(None, "The most tokens of an image, for projectors that can shrink one to fit.", 1, 2**16),
    ]


class ProjectorError(LoadError):
    """The fault is the projector's, so the model would load without it."""


class Cancel:
    """Set from any thread, it ends the encodes that were given it."""

    def __init__(self) -> None:
        self.flag = ctypes.c_bool()

    def set(self) -> None:
        self.flag.value = True

    def is_set(self) -> bool:
        return self.flag.value


def has_mtmd() -> bool:
    return hasattr(native, "mtmd_init_from_file")


def device_for(layout: Layout, options: ProjectorOptions) -> DeviceHandle | None:
    if not (layout.n_gpu_layers and options["mmproj_offload"]):
        return None
    with_layers = [gpu for gpu, share in zip(layout.gpus, layout.shares, strict=True) if share]
    main = layout.gpus[layout.main_gpu]
    return main if main in with_layers else with_layers[0]


def _params(device: DeviceHandle | None, options: ProjectorOptions) -> "native.mtmd_context_params":
    if not has_mtmd():
        raise ProjectorError(NO_MTMD)
    params = native.mtmd_context_params_default()
    params.use_gpu, params.print_timings = device is not None, False
    is_placed = not device or native.llamapy_set_projector_device(params, device.pointer)
    if device and not is_placed and device.name != local()[0].name:
        raise DeviceError(
            worded(
                "this llama.cpp puts a projector on its first GPU, not on {}; pass `mmproj_offload=False`",
                device.name,
            )
        )
    params.n_threads = options["mmproj_threads"] or host.cores()
    params.image_max_tokens = options["image_max_tokens"] or -1
    native.llamapy_watch_encodes(params)  # any callback also keeps a worker from caching the graph
    return params


def measure_projector(file: GgufFile, options: ProjectorOptions) -> tuple[Memory, int]:
    """Measure a projector's memory on the CPU, and the most tokens of an image to be seen at once.

    The oldest engines can tell neither that nor the working buffers.
    """
    params, image_batch = _params(None, options), ctypes.c_int32()
    with log.explained(ProjectorError, f"cannot load the projector {file.paths[0]}"), process.setup_lock:
        total = native.llamapy_measure_projector(os.fsencode(file.paths[0]), params, image_batch)
    weights = sum(tensor.size for tensor in file.tensors.values())
    return Memory(weights, 0, max(0, total - weights)), max(0, image_batch.value)


class _Bitmap(Handle["native.mtmd_bitmap"]):
    what = "bitmap"


class Chunks(Handle["native.mtmd_input_chunks"]):
    """One medium, made ready to encode. `parts` has each chunk's tokens, or the shape of its span."""

    what = "medium"
    parts: list[list[int] | Shape]

    def chunk(self, index: int) -> "Pointer[native.mtmd_input_chunk]":
        return borrow(native.mtmd_input_chunks_get(self.pointer, index), self.pointer)


class ProjectorHandle(Handle["native.mtmd_context"]):
    """Owns a native projector.

    Raises `ProjectorError` and `DeviceError`. It is closed when its model's weights are freed.
    """

    what = "model"

    def __init__(self, model: ModelHandle, file: GgufFile, options: ProjectorOptions) -> None:
        process.claim_compute()
        device, path = device_for(model.layout, options), file.paths[0]
        self.device = device.name if device else CPU
        self.file, self.fingerprint = file, f"{file.fingerprint()} {options['image_max_tokens']}"
        self.memory, model.image_batch = measure_projector(file, options)
        self.on_close: Callable[[], None] | None = None
        params = _params(device, options)
        turn = device.turn if device else Turn()
        with log.explained(ProjectorError, f"cannot load the projector {path}"), process.loading(turn):
            pointer = required(native.mtmd_init_from_file(os.fsencode(path), model.pointer, params))
        super().__init__(pointer, native.mtmd_free, turn=turn)
        del pointer
        self.sample_rate = native.mtmd_get_audio_sample_rate(self.pointer)
        supports: dict[Modality, Callable[..., bool]] = {
            "image": native.mtmd_support_vision,
            "audio": native.mtmd_support_audio,
        }
        self.modalities = tuple(kind for kind, ask in supports.items() if ask(self.pointer))
        self.encoding = threading.RLock()  # the engine has one output buffer
        self._width = native.llama_model_n_embd_inp(model.pointer)
        self._model: Callable[[], object] | None = weakref.ref(model.pointer, lambda _: self.close())

    def close(self) -> None:
        self._model = None
        super().close()
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()

    @property
    def _with_model(self) -> "Pointer[native.mtmd_context]":
        """A pointer that also keeps the vocabulary alive."""
        model = self._model and self._model()
        if model is None:
            process.raise_closed(self.what)
        return borrow(self.pointer, (self.pointer, model))

    def split(self, values: NDArray[Any], name: str) -> Chunks:
        """Resize and cut up rows of RGB bytes, or mono float samples at `sample_rate`. Raises `Error`."""
        if values.ndim == 3:
            pixels = np.ascontiguousarray(values, np.uint8)
            data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_ubyte))
            made = native.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], data)
        else:
            samples = np.ascontiguousarray(values, np.float32)
            made = native.mtmd_bitmap_init_from_audio(len(samples), np.ctypeslib.as_ctypes(samples))
        bitmap = _Bitmap(required(made), native.mtmd_bitmap_free)
        chunks = Chunks(required(native.mtmd_input_chunks_init()), native.mtmd_input_chunks_free)
        with log.explained(Error, f"llama.cpp cannot prepare {name}"):
            if native.llamapy_tokenize_medium(self._with_model, chunks.pointer, bitmap.pointer):
                raise Error
        count = native.mtmd_input_chunks_size(chunks.pointer)
        chunks.parts = [self._part(chunks.chunk(index)) for index in range(count)]
        return chunks

    def _part(self, chunk: "Pointer[native.mtmd_input_chunk]") -> list[int] | Shape:
        count = native.mtmd_input_chunk_get_n_tokens(chunk)
        if native.mtmd_input_chunk_get_type(chunk) == native.MTMD_INPUT_CHUNK_TYPE_TEXT:
            return list(native.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())[:count])
        is_causal = not native.mtmd_decode_use_non_causal(self.pointer, chunk)
        return Shape(count, native.mtmd_input_chunk_get_n_pos(chunk), is_causal)

    def encode(self, chunks: Chunks, index: int, cancel: Cancel) -> Encoded | None:
        """Encode a chunk, or return None if that was cancelled. Raises `Error`."""
        chunk = chunks.chunk(index)
        count = native.mtmd_input_chunk_get_n_tokens(chunk)
        embeddings = np.empty((count, self._width), np.float32)
        out = embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        with log.explained(Error, "the projector failed"), self.encoding, self.turn:
            if native.llamapy_encode(self._with_model, chunk, out, embeddings.size, cancel.flag):
                raise Error
        if cancel.is_set():
            return None
        positions = np.empty((2, count, 4), np.int32)
        for start, rows in enumerate(positions):
            where = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
            native.llamapy_chunk_positions(self.pointer, chunk, start, where)
        return Encoded(embeddings, positions[0], positions[1] - positions[0])
