"""Dataclass fields as absl flags: presets, flagfiles and help."""

import dataclasses
import itertools
import os
import textwrap
import typing
from pathlib import Path
from typing import Any

from absl import flags

from eusr_tf.errors import EusrError
from eusr_tf.flagfiles import read_flagfile
from eusr_tf.settings import from_text, get_choices, get_field_type, parse_field, to_text

_MAX_FLAGFILE_DEPTH = 8
_BOOLEAN_WORDS = ("true", "false", "yes", "no")
_SHORT_BOOLEAN_WORDS = ("0", "1", "on", "off", "t", "f", "y", "n")  # Unless a file has that name.
# Word processors and chat programs substitute these for straight quotes and for --.
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")
_LONG_DASHES = tuple("\u2013\u2014\u2212")


def list_presets() -> dict[str, Path]:
    """Return the flagfile of each preset: inside an installed package, or beside a checkout's."""
    package = Path(__file__).parents[1]
    directory = package / "presets" if (package / "presets").is_dir() else package.parent / "flags"
    return {path.stem: path for path in sorted(directory.glob("*.flags"))}


def parse[T](options: type[T], arguments: list[str], *, takes_paths: bool) -> tuple[T, list[Path]]:
    """Return `arguments` as an instance of the dataclass `options`, and the positional paths.

    Presets override the defaults. Flagfiles and flags then apply from left to right.
    """
    arguments = _expand_flagfiles(arguments)
    _check_arguments(options, arguments)
    values, positionals = _parse_flags(options, arguments)
    if names := values.get("preset"):
        presets = list_presets()
        for name in set(names) - presets.keys():
            raise EusrError(f"--preset={name} is unknown. Choose from: {', '.join(presets)}.")
        preset_flags = _expand_flagfiles([f"--flagfile={presets[name]}" for name in names])
        values, positionals = _parse_flags(options, preset_flags + arguments)
    if positionals and not takes_paths:
        raise EusrError(
            f"'{positionals[0]}' is not a flag. Write flags as --name=value; --help lists them."
        )
    return options(**values), [Path(os.path.expanduser(path)) for path in positionals]


def _check_arguments(options: type, arguments: list[str]) -> None:
    """Reject the `arguments` that absl would accept with a meaning that the user did not intend."""
    field_types = {field.name: get_field_type(field) for field in dataclasses.fields(options)}
    removed_flags = getattr(options, "removed_flags", {})
    before_separator = itertools.takewhile(lambda argument: argument != "--", arguments)
    for argument, following in itertools.pairwise([*before_separator, ""]):
        name, equals, value = argument.lstrip("-").partition("=")
        is_flag = argument.startswith("-")
        text = value if is_flag else argument
        if text.startswith(_CURLY_QUOTES + _LONG_DASHES) and not os.path.lexists(text):
            raise EusrError(
                f"{argument} has a curly quote or a long dash. Type straight quotes, and - or --."
            )
        if is_flag and name in removed_flags:
            raise EusrError(removed_flags[name])
        if not is_flag or equals:
            continue
        if bool in (field_types.get(name), field_types.get(name.removeprefix("no"))):
            word = following.lower()
            is_short_word = word in _SHORT_BOOLEAN_WORDS and not os.path.lexists(following)
            if word in _BOOLEAN_WORDS or is_short_word:
                name = name if name in field_types else name.removeprefix("no")
                raise EusrError(
                    f"{argument} {following}: a boolean flag takes no separate value. Write "
                    f"--{name}=true or --{name}=false. For a path, write ./{following}."
                )
        elif name in field_types and following.startswith("--"):
            raise EusrError(f"{argument} has no value before {following}. Write --{name}=VALUE.")


class _FieldParser(flags.ArgumentParser[Any]):
    """Parses the value of one field. An empty value unsets an optional scalar field."""

    def __init__(self, field: dataclasses.Field[Any]) -> None:
        self.field = field

    def parse(self, argument: str) -> Any:
        is_tuple = typing.get_origin(get_field_type(self.field)) is tuple
        if not argument and self.field.default is None and not is_tuple:
            return None
        return parse_field(self.field, argument)


def _parse_flags(options: type, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the values of the flags that are in `arguments`, and the positional arguments."""
    # A new FlagValues, so that commands cannot conflict with each other or with TensorFlow.
    flag_values, fields = flags.FlagValues(), dataclasses.fields(options)
    for field in fields:
        definition = field.name, None, field.metadata["help"]
        if get_field_type(field) is bool:
            flags.DEFINE_bool(*definition, flag_values=flag_values)
        elif field.metadata["repeats"]:
            flags.DEFINE_multi_string(*definition, flag_values=flag_values)
        else:
            flags.DEFINE(_FieldParser(field), *definition, flag_values=flag_values)
    try:
        positionals = flag_values(["eusr", *arguments])[1:]
    except flags.Error as error:
        raise EusrError(f"{error}\n--help lists the flags.") from error
    values = {}
    for field in (field for field in fields if flag_values[field.name].present):
        value: Any = flag_values[field.name].value
        if field.metadata["repeats"] and field.metadata["commas"]:
            value = tuple(item for text in value for item in _split_items(text))
        elif field.metadata["repeats"]:
            value = tuple(value)
        values[field.name] = value
    return values, positionals


def _split_items(text: str) -> tuple[str, ...]:
    """Return the comma-separated items of `text`. An existing path is one item."""
    text = from_text(str, text)
    return (text,) if os.path.exists(os.path.expanduser(text)) else from_text(tuple[str], text)


def _expand_flagfiles(arguments: list[str], depth: int = 0) -> list[str]:
    """Return `arguments` with each --flagfile replaced by the arguments in its file."""
    expanded: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
            continue
        path = from_text(Path, value if equals else next(remaining, ""))
        if depth > _MAX_FLAGFILE_DEPTH:
            raise EusrError(f"--flagfile: {path} includes itself. Remove that line.")
        expanded += _expand_flagfiles(read_flagfile(path), depth + 1)
    return expanded


def format_help(usage: str, options: type) -> str:
    """Return the --help text of the dataclass `options`, under the line `usage`."""
    lines = [f"usage: {usage}", "", str(options.__doc__), ""]
    for field in dataclasses.fields(options):
        field_type, description = get_field_type(field), field.metadata["help"]
        if heading := field.metadata["heading"]:
            lines.append(f"\n{heading}:" if lines[-1] else f"{heading}:")
        value = f"={'|'.join(get_choices(field_type)) or field.name.upper()}"
        if field_type is bool:
            value = "=true|false" if field.default else ""
        elif default := to_text(field.default):
            description += f" Default: {default}."
        lines.append(f"  --{field.name}{value}")
        lines.append(textwrap.indent(textwrap.fill(description, 74), " " * 6))
    lines += ["  --flagfile=FILE", "      Read flags from a file, one on each line."]
    return "\n".join(lines)
