"""The `eusr` command: dispatches to a subcommand, reports errors, and sets the exit status."""

import dataclasses
import gc
import glob
import importlib
import io
import logging
import os
import signal
import sys
import threading
import warnings
from pathlib import Path
from types import FrameType
from typing import NoReturn

from absl import flags
from tqdm import tqdm

from eusr_tf import __version__
from eusr_tf.cli.parsing import format_help, parse
from eusr_tf.errors import EusrError, format_as_flags

# Each command's positional arguments and summary. It is a module with `Options` and `run`.
COMMANDS = {
    "upscale": ("IMAGE|DIRECTORY...", "Upscale photos."),
    "preview": ("IMAGE", "Compare models on one region of a photo."),
    "ui": ("", "Upscale and compare photos in a browser."),
    "train": ("", "Train a generator, or resume its run."),
    "evaluate": ("", "Score a model or a directory of SR images."),
    "compare": ("SCORES.json...", "Make tables and figures from score files."),
    "export": ("", "Write a model for ONNX, ncnn, PyTorch tools, LiteRT or TensorFlow."),
    "download": ("training_images", "Download a set of public training images."),
}
_HELP_FLAGS = {"-h", "-help", "--help", "--helpfull", "--helpshort"}


class _Terminated(KeyboardInterrupt):
    """A termination signal, which unwinds the stack as Ctrl-C does. Its argument is the number."""


def main(argv: list[str]) -> int:
    """Run the command line `argv`, which excludes the program name, and return the exit status."""
    name, *arguments = argv or ["--help"]
    if name == "--version":
        print(f"eusr_tf {__version__}")
        return 0
    if name not in COMMANDS:
        listing = "\n".join(f"  {command:10}{text}" for command, (_, text) in COMMANDS.items())
        usage = f"usage: eusr COMMAND [flags]\n\n{listing}\n\nEach command has its own --help."
        if name in _HELP_FLAGS:
            print(usage)
            return 0
        print(f"eusr: '{name}' is not a command.\n{usage}", file=sys.stderr)
        return 2
    command, paths = importlib.import_module(f"eusr_tf.cli.{name}"), COMMANDS[name][0]
    if _HELP_FLAGS & set(arguments):
        print(format_help(f"eusr {name} [flags] {paths}".strip(), command.Options))
        return 0
    flag_names = {field.name for field in dataclasses.fields(command.Options)} | {"flagfile"}
    _prepare_process(flag_names)
    try:
        options, positionals = parse(command.Options, arguments, takes_paths=bool(paths))
        if paths:
            command.run(options, _expand_patterns(positionals))
        else:
            command.run(options)
    except EusrError as error:
        print(f"eusr {name}: {format_as_flags(str(error), flag_names)}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        raise  # `run_script` exits quietly.
    except (OSError, MemoryError) as error:
        print(f"eusr {name}: {str(error) or 'There is not enough free memory.'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.args[0] if isinstance(interrupt, _Terminated) else signal.SIGINT)
    return 0


def _expand_patterns(paths: list[Path]) -> list[Path]:
    """Return `paths` with patterns such as *.jpg expanded, which Windows shells do not do."""

    def expand_pattern(path: Path) -> list[Path]:
        matches = [] if os.path.lexists(path) else sorted(glob.glob(str(path), recursive=True))
        return list(map(Path, matches)) or [path]

    return [match for path in paths for match in expand_pattern(path)]


def run_script(*command: str) -> NoReturn:
    """Run `main` on `command` and the arguments of this process, and exit with its status."""
    # Importing TensorFlow makes a million objects that live to the end. Searching them for cycles,
    # on the way and again at exit, would take over a second.
    gc.set_threshold(100_000, 20, 100)
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _raise_terminated)
    status = 141  # The status that shells report for SIGPIPE, as after `| head`.
    try:
        status = main([*command, *sys.argv[1:]])
        sys.stdout.flush()
    except BrokenPipeError:  # Python would flush again as it exits, and print the error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # nanobind, which PyTorch uses, reports every object that is frozen at exit as a leak.
    if "torch" not in sys.modules:
        gc.freeze()
    sys.exit(status)


def _raise_terminated(number: int, frame: FrameType | None) -> NoReturn:
    """Handle the signal `number`, so that temporary files are removed. A second one is fatal."""
    signal.signal(number, signal.SIG_DFL)
    raise _Terminated(number)


class _TqdmLoggingHandler(logging.Handler):
    """Prints log records above the progress bar, with the arguments in `flag_names` as flags."""

    def __init__(self, flag_names: set[str]) -> None:
        super().__init__()
        self.flag_names = flag_names

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(format_as_flags(self.format(record), self.flag_names), file=sys.stderr)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _prepare_process(flag_names: set[str]) -> None:
    """Configure the process-wide state that a library must leave alone: environment and logging."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if isinstance(sys.stdout, io.TextIOWrapper):  # It may not be able to encode a file's name.
        is_utf8 = sys.stdout.encoding.lower() == sys.getfilesystemencoding() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_utf8 else "backslashreplace")
    tqdm.set_lock(threading.RLock())  # Its default lock starts a second Python process.
    flags.FLAGS.mark_as_parsed()  # Or TensorFlow would parse our arguments, and reject them.
    warnings.filterwarnings("ignore", module="PIL")  # About large images and corrupt tags.
    for library in ("imagecodecs", "tifffile", "tensorflow"):
        logging.getLogger(library).addFilter(_is_error)
    logger = logging.getLogger("eusr_tf")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_TqdmLoggingHandler(flag_names)], False
