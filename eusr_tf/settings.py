"""Settings as dataclass fields, and their text form in flags and flagfiles."""

import dataclasses
import math
import os
import re
import typing
from pathlib import Path
from typing import Any, Literal

from eusr_tf.errors import EusrError
from eusr_tf.specs import split_top_level

# 500.000 or 500,000, which would otherwise be parsed as 500, or as the items 500 and 0.
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}\.\d{3}|(.*,\s*)?[1-9]\d{0,2},0\d\d(,.*)?")


class _GroupedDigitsError(ValueError):
    """An integer has a thousands separator."""


def define_setting(
    default: Any,
    description: str,
    low: float | None = None,
    high: float = math.inf,
    *,
    repeats: bool = False,
    commas: bool = True,
    heading: str | None = None,
) -> Any:
    """Return a dataclass field that is also a flag.

    Args:
        default: The default value.
        description: The help text.
        low: The inclusive minimum of a number.
        high: The inclusive maximum of a number.
        repeats: Each occurrence of the flag appends to a tuple of strings.
        commas: Commas also separate the items of a flag that `repeats`.
        heading: The title that `--help` prints before this field.
    """
    return dataclasses.field(
        default=default,
        metadata={
            "help": description,
            "range": (low, high),
            "repeats": repeats,
            "commas": commas,
            "heading": heading,
        },
    )


def get_field_type(field: dataclasses.Field[Any]) -> Any:
    """Return the type of `field`, without `| None`."""
    if typing.get_origin(field.type) is typing.Union:
        return typing.get_args(field.type)[0]
    return field.type


def get_choices(field_type: Any) -> tuple[str, ...]:
    """Return the Literal values of `field_type` or of its items, or () if it has none."""
    if typing.get_origin(field_type) is tuple:
        field_type = typing.get_args(field_type)[0]
    return typing.get_args(field_type) if typing.get_origin(field_type) is Literal else ()


def strip_quotes(text: str) -> str:
    """Return `text` without a pair of enclosing quotes, which no shell removes in a flagfile."""
    match = re.fullmatch(r""""([^"]*)"|'([^']*)'""", text)
    return text[1:-1] if match else text


def from_text(field_type: Any, text: str) -> Any:
    """Return `text` as a value of `field_type`, or raise ValueError."""
    text = strip_quotes(text.strip())
    if field_type in (int, tuple[int, ...]) and _GROUPED_DIGITS.fullmatch(text):
        raise _GroupedDigitsError
    if typing.get_origin(field_type) is tuple:
        item_type = typing.get_args(field_type)[0]
        items = split_top_level(text, ",")
        return tuple(from_text(item_type, item) for item in items if item.strip())
    if typing.get_origin(field_type) is Literal:
        return text.lower()
    if field_type is Path:
        return Path(os.path.expanduser(text))
    if field_type is int and not text.isdecimal():
        if not (number := float(text)).is_integer():  # Accepts 5e5.
            raise ValueError("expected an integer")
        return int(number)
    return field_type(text)


def to_text(value: Any) -> str:
    """Return the text of `value` that `from_text` parses."""
    if isinstance(value, tuple):
        return ",".join(map(to_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def parse_field(field: dataclasses.Field[Any], text: str) -> Any:
    """Return `text` as a value of `field`, or raise an EusrError that names it."""
    try:
        return from_text(get_field_type(field), text)
    except (TypeError, ValueError) as error:
        hint = field.metadata["help"]
        if isinstance(error, _GroupedDigitsError):
            hint = "Write an integer without thousands separators, as in 500000 or 5e5."
        raise EusrError(f"`{field.name}={text}` is not valid. {hint}") from None


def coerce_fields(options: Any) -> None:
    """Parse the fields of `options` as flags are parsed, so that "c,d", 4 and 5e5 are accepted."""
    for field in dataclasses.fields(options):
        value, field_type = getattr(options, field.name), get_field_type(field)
        if value is not None and type(value) is not field_type and field_type is not bool:
            text = to_text(tuple(value) if isinstance(value, list | range) else value)
            object.__setattr__(options, field.name, parse_field(field, text))


def check_fields(options: Any) -> None:
    """Raise EusrError if a field of `options` is outside its choices or its range."""
    for field in dataclasses.fields(options):
        value, field_type = getattr(options, field.name), get_field_type(field)
        if value is None:
            continue
        argument = f"`{field.name}={to_text(value)}`"
        items = value if typing.get_origin(field_type) is tuple else [value]
        if (choices := get_choices(field_type)) and not set(items) <= set(choices):
            raise EusrError(f"{argument} is unknown. Choose from: {', '.join(choices)}.")
        low, high = field.metadata["range"]
        if low is not None and not (low <= value <= high and math.isfinite(value)):
            allowed = f"{low} or more" if high == math.inf else f"{low} to {high}"
            raise EusrError(f"{argument} is out of range. Use {allowed}.")
