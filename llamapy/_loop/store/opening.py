"""Opens a context's store of conversations, from its options."""

from __future__ import annotations

from collections.abc import Callable

from ..._util.files import user_path
from ..._util.wording import worded
from ..step import Limits
from .budget import HostBudget, shared_budget
from .disk_folder import DiskFolder
from .options import StorageOptions
from .store import ConversationStore

_DEFAULT_DISK = 2**34  # bytes


def open_store(options: StorageOptions, limits: Limits, key_for: Callable[[str], bytes]) -> ConversationStore:
    """Open the store, and any folder. Raises `ValueError` and `OSError`."""
    budget = shared_budget() if options["cache_ram"] is None else HostBudget(options["cache_ram"])
    if options["cache_dir"] is None:
        if options["cache_disk"]:
            raise ValueError(worded("`cache_disk` cannot be honoured without `cache_dir`"))
        return ConversationStore(limits, budget)
    path, limit = user_path(options["cache_dir"]), options["cache_disk"] or _DEFAULT_DISK
    folder = DiskFolder(path, limit, key_for, limits)
    key_for("")  # it reads the model's file, which may be gone later
    return ConversationStore(limits, budget, folder)
