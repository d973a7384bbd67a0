"""The syntax `NAME(KEY=LITERAL, ...)` of --model, --discriminator, --losses and the like."""

import ast
import re
from typing import Any, NamedTuple

from eusr_tf.errors import EusrError

_MAX_LENGTH = 4096
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)


class Spec(NamedTuple):
    """A built-in or dotted `name`, and the keyword `arguments` to call it with."""

    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        """Return the canonical text, with sorted keys, which `parse_spec` reads back."""
        arguments = ", ".join(f"{key}={value!r}" for key, value in sorted(self.arguments.items()))
        return f"{self.name}({arguments})" if arguments else self.name


def parse_spec(text: str, flag: str) -> Spec:
    """Parse `text`, the value of `flag`. Its arguments are literals, and no code is evaluated."""
    name, parenthesis, rest = text.strip().partition("(")
    if not parenthesis:
        return Spec(name, {})
    try:
        return Spec(name.strip(), _parse_arguments(rest))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise EusrError(
            f"{flag}: cannot parse {text[:200]}. Write NAME(KEY=VALUE, ...), where each value is a "
            "Python literal: a number, a quoted string, True, False, None, or a tuple, list or "
            "dict of those."
        ) from error


def _parse_arguments(text: str) -> dict[str, Any]:
    """Return the keyword arguments in `text`, which follows the opening parenthesis."""
    if len(text) > _MAX_LENGTH:
        raise ValueError("the text is too long")
    match ast.parse(f"call({text}", mode="eval").body:
        case ast.Call(func=ast.Name(), args=[], keywords=keywords):
            arguments = {key.arg: ast.literal_eval(key.value) for key in keywords if key.arg}
            if len(arguments) == len(keywords):
                return arguments
    raise ValueError("expected distinct keyword arguments")


def split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` character that is outside brackets and their strings."""
    parts, depth, offset = [""], 0, 0
    while offset < len(text):
        match = _TOKEN.match(text, offset) if depth else None
        token = match[0] if match else text[offset]
        offset += len(token)
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}"):
            depth = max(depth - 1, 0)
        if token == separator and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return parts
