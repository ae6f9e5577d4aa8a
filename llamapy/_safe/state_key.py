"""What a context's exported state depends on."""

from __future__ import annotations

import hashlib

from .. import native
from .context_params import ROPE_OPTIONS, CacheOptions, long_rope_threshold
from .devices import engine_version
from .model import ModelHandle
from .projector import ProjectorHandle


class StateKey:
    """Hashes the weights and settings under which a state is right. It keeps no native memory alive.

    `model` and `setting` are part of the saved-sequence format. `adapters` is always the name of those in
    effect, and the projector counts only for tokens with media.
    """

    def __init__(
        self,
        model: ModelHandle,
        options: CacheOptions,
        flash_attn: bool,
        max_length: int,
        projector: ProjectorHandle | None,
    ) -> None:
        self.model = bytes.fromhex(model.fingerprint)
        shape = sorted(
            item for item in model.metadata.items() if item[0].startswith(f"{model.architecture}.")
        )
        chosen = [options.get(name) for name in ("type_k", "type_v", *ROPE_OPTIONS)]
        self._streams = repr(options["kv_unified"] is not False or options["n_seq_max"]).encode()
        self._settings = repr([engine_version(), native.LLAMA_STATE_SEQ_VERSION, shape, chosen, flash_attn])
        if threshold := long_rope_threshold(model):
            self._settings += " long" if max_length > threshold else " short"
        self._file = model.file
        self._projector = projector and (projector.file, projector.fingerprint)

    def for_cache(self, adapters: str) -> bytes:
        """Hash all that a conversation in `cache_dir` depends on."""
        return _hash(self.setting(adapters, has_media=True).hex(), self._streams.hex())

    def setting(self, adapters: str, has_media: bool) -> bytes:
        """Hash all that a saved sequence's state depends on. The first call reads all the weights."""
        files = [self._file, self._projector[0]] if self._projector and has_media else [self._file]
        return _hash(self._sampled_setting(adapters, has_media).hex(), *(file.digest for file in files))

    def fits(self, setting: bytes, adapters: str, has_media: bool) -> bool:
        """Tell whether a saved state can be used. Older releases hashed only samples of the weights."""
        return any(setting == each(adapters, has_media) for each in (self._sampled_setting, self.setting))

    def _sampled_setting(self, adapters: str, has_media: bool) -> bytes:
        projector = self._projector[1] if self._projector and has_media else ""
        return _hash(self._settings, adapters + projector)


def _hash(*parts: str) -> bytes:
    return hashlib.sha256(" ".join(parts).encode()).digest()
