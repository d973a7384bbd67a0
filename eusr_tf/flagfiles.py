"""The reader of flagfiles: one --name=value on each line."""

import contextlib
import os
import re
from pathlib import Path

from eusr_tf.errors import EusrError
from eusr_tf.settings import strip_quotes
from eusr_tf.storage.run_paths import RUN_FIRST_LINE, RunPaths

_VARIABLE = re.compile(r"\$[A-Za-z_{(]\w*[})]?")
_COMMENT_OR_FLAG = re.compile(r"\s(#|//|--)")


def read_flag_values(path: Path) -> dict[str, str]:
    """Return the literal text of each flag in `path`, which a run wrote, by flag name."""
    flags = (line.partition("=") for line in _read_lines(path) if line.startswith("--"))
    return {name.removeprefix("--"): value for name, _, value in flags}


def read_flagfile(path: Path) -> list[str]:
    """Return the command-line arguments in `path`, which a user may have written or edited."""
    lines = _read_lines(path)
    is_from_run = bool(lines) and lines[0].startswith(RUN_FIRST_LINE)
    run_settings = _read_run_settings(path.parent) if is_from_run else {}
    arguments = []
    for line in lines:
        name, _, value = line.removeprefix("--").partition("=")
        if line.startswith(("#", "//")):
            continue
        if run_settings.get(name) != value:
            arguments.append(_parse_line(path, line))
        elif name == "run_dir":  # The run is where its files are now, even if it was moved.
            arguments.append(f"--run_dir={path.parent}")
        else:  # A run writes its values without quotes, whatever they contain.
            arguments.append(line)
    return arguments


def _read_lines(path: Path) -> list[str]:
    """Return the nonblank lines of `path`. absl would keep a byte order mark or an indent."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise EusrError(f"`flagfile`: cannot read {path} as UTF-8 text ({error}).") from error
    return [line.strip() for line in text.splitlines() if line.strip()]


def _read_run_settings(directory: Path) -> dict[str, str]:
    """Return the settings that the run in `directory` recorded, or {} if it is not a run."""
    from eusr_tf.storage.archive import read_archive

    paths = RunPaths(directory)
    if not (paths.checkpoint.exists() or paths.history.exists()):
        return {}
    with contextlib.suppress(EusrError, KeyError):  # Format 1 has them only in config.flags.
        header, _ = read_archive(paths.checkpoint, "checkpoint", None, header_only=True)
        return header["settings"]
    with contextlib.suppress(EusrError):
        return read_flag_values(paths.settings)
    return {}


def _parse_line(path: Path, line: str) -> str:
    """Return `line` as a shell would pass it, or raise EusrError if its meaning is unclear."""

    def make_error(reason: str) -> EusrError:
        return EusrError(f"{path}: the line '{line}' {reason}")

    # Lines that were copied from a shell script end in a continuation. C:\ is a path.
    name, equals, value = re.sub(r"\s*(?<!:)\\$", "", line).partition("=")
    text = strip_quotes(value)
    is_quoted, is_existing_path = text != value, os.path.lexists(os.path.expanduser(text))
    is_literal = is_existing_path or (is_quoted and value.startswith("'"))
    has_extra_text = not is_literal and not is_quoted and _COMMENT_OR_FLAG.search(value)
    if not re.fullmatch(r"-\S+", name) or has_extra_text:
        raise make_error(
            "is not one flag. Put one --name=value or one # comment on a line, with quotes around "
            "a value that contains ' #', ' //' or ' --'."
        )
    if is_literal:
        return f"{name}{equals}{value}"
    if "\\" in text and os.sep != "\\":
        raise make_error(
            "has a backslash. Separate directories with /, write spaces without escapes, or put "
            "the value in single quotes to keep it."
        )
    for variable in _VARIABLE.findall(text):
        if os.path.expandvars(variable) == variable:
            raise make_error(
                f"has {variable}, which is not a set environment variable. Set it, or put the "
                "value in single quotes to keep the $."
            )
    return f"{name}{equals}{os.path.expandvars(value)}"
