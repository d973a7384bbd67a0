"""Measures the tables of docs/performance.md, and prints them as Markdown."""

import argparse
import contextlib
import os
import platform
import re
import tempfile
from importlib import metadata
from pathlib import Path

from tables import TABLES, Suite, make_job

from eusr_tf.parallel import CORES
from eusr_tf.storage.downloads import get_assets_directory
from eusr_tf.storage.files import write_text

PAGE_PATH = Path(__file__).resolve().parents[1] / "docs/performance.md"


def describe_machine() -> str:
    """Return a sentence that names the processor and the versions of the engines."""
    cpu_info = Path("/proc/cpuinfo").read_text()
    match = re.search(r"model name\s*: (.*)", cpu_info)
    extensions = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_bf16": "bfloat16"}
    features = [
        f"{'with' if re.search(rf'\b{flag}\b', cpu_info) else 'without'} {name}"
        for flag, name in extensions.items()
    ]
    packages = {
        "tensorflow": "TensorFlow",
        "torch": "PyTorch",
        "spandrel": "spandrel",
        "ncnn": "ncnn",
    }
    versions = [f"{name} {metadata.version(package)}" for package, name in packages.items()]
    return (
        f"The figures are from {CORES} cores of {match[1] if match else platform.machine()} "
        f"({', '.join(features)}),\nwith Python {platform.python_version()}, {', '.join(versions)}."
    )


def format_table(header: list[str], *rows: list[str]) -> str:
    """Return a Markdown table, with numeric columns aligned to the right."""
    alignments = ["---:" if re.fullmatch(r"[\d.,]+", cell) else "---" for cell in rows[0]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignments, *rows))


def replace_section(page: str, name: str, text: str) -> str:
    """Return `page` with `text` between the comments `<!-- NAME -->` and `<!-- end -->`."""
    pattern = re.compile(rf"<!-- {name} -->\n.*?<!-- end -->", re.DOTALL)
    if not pattern.search(page):
        raise ValueError(f"The page has no section <!-- {name} -->.")
    return pattern.sub(lambda _: f"<!-- {name} -->\n\n{text}\n\n<!-- end -->", page)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="by default, all")
    parser.add_argument("--size", choices=("tiny", "default", "full"), default="default")
    parser.add_argument("--write", action="store_true", help="also update docs/performance.md")
    options = parser.parse_args(arguments)

    def report_section(name: str, text: str) -> None:
        print(text, end="\n\n", flush=True)
        if options.write:
            write_text(PAGE_PATH, replace_section(PAGE_PATH.read_text("utf-8"), name, text))

    report_section("machine", describe_machine())
    suite, assets_directory = Suite(options.size), get_assets_directory().absolute()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ.update(
            EUSR_ASSETS=str(assets_directory), EUSR_CACHE=directory, TF_CPP_MIN_LOG_LEVEL="3"
        )
        suite.measure([make_job("write_models", is_tiny=options.size == "tiny")])
        for name in options.tables or TABLES:
            report_section(name, format_table(*TABLES[name](suite)))


if __name__ == "__main__":
    main()
