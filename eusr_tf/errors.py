"""The one exception that the package raises on purpose, and the wording of argument names."""

import re
from collections.abc import Container

_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]*))?`")


class EusrError(Exception):
    """An error that the user can fix. Its message names the argument or file, and the next step.

    Write an argument in backticks, as `scale` or `scale=5`. The command line shows it as a flag.
    """


def format_as_flags(message: str, flag_names: Container[str]) -> str:
    """Return `message` with each backticked argument that is in `flag_names` written as a flag.

    `scale=5` becomes --scale=5, `overwrite=True` --overwrite, `fast_path=False` --nofast_path,
    and the plural `plugins` the repeatable --plugin.
    """

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in flag_names:
            name = name.removesuffix("s")
        if name not in flag_names:
            return match[0]
        if value in (None, "True"):
            return f"--{name}"
        return f"--no{name}" if value == "False" else f"--{name}={value}"

    return _ARGUMENT.sub(format_flag, message)
