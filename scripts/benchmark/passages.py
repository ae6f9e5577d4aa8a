"""Prompts for speculation. The model writes each reply itself, greedily."""

from __future__ import annotations

REPLY_TOKENS = 80

_REPORT = (
    "On Monday the harbour office opened an hour late, because the night ferry had brought more freight than "
    "the cranes could clear. Captain Berg counted the crates twice, signed the ledger, and sent the empty "
    "wagons back to the yard. By noon the fog had lifted, and Captain Berg walked the length of the quay to "
    "inspect the new moorings. Two of them were loose, so a diver was called for the afternoon. The office "
    "closed at six, and Captain Berg wrote that Monday had been an ordinary day after all."
)
_CODE = """def summarize(rows):
    total = 0
    largest = None
    for row in rows:
        if row.amount is None:
            continue
        total += row.amount
        if largest is None or row.amount > largest:
            largest = row.amount
    if not rows:
        return {"total": 0, "mean": None, "largest": None}
    return {"total": total, "mean": total / len(rows), "largest": largest}
"""

PROMPTS = {
    "passage": (
        f"Draft:\n{_REPORT}\n\nThe same text, with Tuesday in place of Monday and Holm in place of Berg:\n"
        "On Tuesday the harbour office opened an hour late, because the night ferry had brought more freight "
        "than the cranes could clear. Captain Holm"
    ),
    "code": (
        f"{_CODE}\n\n# The same function, with rows and row renamed to sales and sale:\n"
        "def summarize(sales):\n    total = 0\n    largest = None\n    for sale in"
    ),
    "prose": "The history of the bicycle begins in the early nineteenth century, when",
}
