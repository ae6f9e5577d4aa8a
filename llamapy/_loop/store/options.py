"""The options for where a context keeps what it evicts."""

import os
from typing import Annotated

from typing_extensions import TypedDict

from ..._util.options import Option

_MOST = 2**50


class StorageOptions(TypedDict, total=False):
    cache_ram: Annotated[
        int | None,
        Option(
            None,
            "Bytes of host memory for evicted conversations. By default all contexts share a budget.",
            0,
            _MOST,
        ),
    ]
    checkpoint_ram: Annotated[
        int,
        Option(
            2**30, "Bytes of host memory for checkpoints of recurrent state and sliding windows.", 0, _MOST
        ),
    ]
    cache_dir: Annotated[
        str | os.PathLike[str] | None, Option(None, "A folder in which conversations outlive the process.")
    ]
    cache_disk: Annotated[
        int | None,
        Option(None, "The most bytes of conversations in `cache_dir`. By default 16 GiB.", 1, _MOST),
    ]
