"""Bodies that are not plain JSON. TypeSafe's client compresses them, and sends images as parts of a form."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from python_multipart import create_form_parser

from .._wire.refusal import Refusal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_WINDOW_BITS = 23  # the most that HTTP allows
_MAX_PARTS = 16

Decoder = Callable[[bytes, int], bytes]


def decoder_for(encoding: str) -> Decoder:
    """Return a function from a body's next bytes to what they stand for, up to a length. Raises `Refusal`."""
    if encoding.lower() in ("", "identity"):
        return lambda data, _most: data
    if encoding.lower() != "zstd":
        raise Refusal(415, f"the Content-Encoding {encoding!r:.40} is not supported; zstd is")
    decompressor = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _WINDOW_BITS})

    def decode(data: bytes, most: int) -> bytes:
        try:
            return decompressor.decompress(data, most) if data else data
        except (zstd.ZstdError, EOFError) as error:
            raise Refusal(400, f"the body is not valid zstd: {error}") from None

    return decode


def parts_of(body: bytearray, content_type: str) -> dict[str, bytes]:
    """Split a multipart form. Raises `Refusal`."""
    found: list[tuple[str, bytes]] = []

    def add(name: bytes | None, value: bytes | None) -> None:
        found.append(((name or b"").decode(errors="replace"), value or b""))
        if len(found) > _MAX_PARTS:
            raise Refusal(400, f"the body has over {_MAX_PARTS} parts, which is the limit")

    def add_file(file: Any) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    try:
        parser = create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, field.value),
            add_file,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(bytes(body))
        parser.finalize()
    except ValueError as error:
        raise Refusal(400, f"the body is not a valid form: {error}") from None
    return dict(found)
