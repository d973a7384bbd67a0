"""Imports plugins: the user's own classes and functions, named like my_nets.Tiny."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from eusr_tf.errors import EusrError
from eusr_tf.specs import Spec


def is_plugin_name(name: str) -> bool:
    """Return whether `name` has the form MODULE.ATTRIBUTE."""
    return "." in name and all(part.isidentifier() for part in name.split("."))


def check_module(name: str, flag: str) -> None:
    """Raise EusrError unless the top-level module of `name`, a value of `flag`, can be found."""
    # `python script.py` searches the working directory, but the installed `eusr` does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    package = name.partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        raise EusrError(
            f"{flag}: there is no module '{package}' for {name}. Run the command in the directory "
            f"that contains {package}.py, or add that directory to PYTHONPATH."
        )


def import_plugin_object(name: str, flag: str) -> Callable[..., Any]:
    """Return the class or function `name`. An error inside its module keeps its traceback."""
    check_module(name, flag)
    module, _, attribute = name.rpartition(".")
    try:
        plugin = getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise EusrError(f"{flag}: {module} cannot be imported ({error}).") from error
    if not callable(plugin):
        raise EusrError(f"{flag}: {module} has no class or function '{attribute}'. Check the name.")
    return plugin


def bind_plugin_function(spec: Spec, flag: str, *parameter_names: str) -> Callable[..., Any]:
    """Return the plugin `spec` with its arguments bound, if it also takes `parameter_names`."""
    plugin = import_plugin_object(spec.name, flag)
    try:
        inspect.signature(plugin).bind(*parameter_names, **spec.arguments)
    except TypeError as error:
        keywords = (f"{key}={value!r}" for key, value in spec.arguments.items())
        call = f"{spec.name}({', '.join((*parameter_names, *keywords))})"
        raise EusrError(f"{flag}: it must be possible to call {call}, but: {error}.") from error
    return functools.partial(plugin, **spec.arguments)


def instantiate_plugin(spec: Spec, flag: str, /, **arguments: Any) -> Any:
    """Return the result of calling the plugin `spec` with its own arguments and `arguments`."""
    return bind_plugin_function(Spec(spec.name, arguments | spec.arguments), flag)()
