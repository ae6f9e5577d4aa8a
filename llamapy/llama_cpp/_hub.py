"""Downloads the one file of a repository that a pattern names."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def download(repo_id: str, pattern: str, others: Sequence[str] = (), **where: Any) -> str:
    """Download the file that matches.

    `where` has `local_dir` and `cache_dir`. Without the hub, what was downloaded before will do.
    """
    import huggingface_hub  # slow to import

    try:
        info = huggingface_hub.model_info(repo_id, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        files = [each.rfilename for each in info.siblings or ()]
    except Exception as error:  # its HTTP client's errors share no base
        try:
            found = huggingface_hub.snapshot_download(
                repo_id, local_files_only=True, allow_patterns=[], **where
            )
        except OSError:
            raise error from None
        files = [each.relative_to(found).as_posix() for each in Path(found).rglob("*") if each.is_file()]
        where["local_files_only"] = True
    main = _only(files, pattern, repo_id)
    shards = fnmatch.filter(files, re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-?????\1", main))
    for name in {*shards, *(_only(files, each, repo_id) for each in others)} - {main}:
        huggingface_hub.hf_hub_download(repo_id, name, **where)
    return str(huggingface_hub.hf_hub_download(repo_id, main, **where))


def _only(files: list[str], pattern: str, repo_id: str) -> str:
    found = fnmatch.filter(files, pattern)
    if len(found) != 1:
        count = "Multiple files" if found else "No file"
        raise ValueError(
            f"{count} found in {repo_id} matching {pattern}. It has: {', '.join(found or files)}"
        )
    return found[0]
