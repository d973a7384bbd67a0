"""Counts and lists in messages."""

from collections.abc import Sequence

_MAX_ITEMS_SHOWN = 5


def format_count(number: int, noun: str) -> str:
    """Return `number` and `noun`, such as "1 file" or "2 directories"."""
    if number != 1:
        noun = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{number:,} {noun}"


def format_list(items: Sequence[object]) -> str:
    """Return the first five `items`, separated by commas, and the count of the rest."""
    text = ", ".join(map(str, items[:_MAX_ITEMS_SHOWN]))
    omitted_count = len(items) - _MAX_ITEMS_SHOWN
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
