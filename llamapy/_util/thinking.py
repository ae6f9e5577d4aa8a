"""What is known of reasoning without looking at a template."""

from __future__ import annotations

import re

BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}  # tokens, where a template has no efforts

_ABOUT_THINKING = re.compile("think|reason|effort")
_ABOUT_HISTORY = re.compile("preserve|keep|clear|drop|strip|truncate|history|content")


def steers_thinking(variable: str) -> bool:
    """Tell by its name whether a template's variable may decide how the next reply thinks."""
    return bool(_ABOUT_THINKING.search(variable)) and not _ABOUT_HISTORY.search(variable)
