"""Rows of cells as terminal text, Markdown, CSV and LaTeX. A cell that is text stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from tabulate import tabulate

Cell = str | float | None
Rows = Sequence[Sequence[Cell]]  # The first is the heading.

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&$~]")
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",  # After a line break it would start an argument.
    "*": "{*}",
    **{character: "\\" + character for character in "&%$#_{}"},
}


def to_printable(text: str) -> str:
    """Return `text` with a space for each control character."""
    return "".join(character if character.isprintable() else " " for character in text)


def _format_cells(
    rows: Rows, escape: Callable[[str], str] = str, missing: str = "-"
) -> list[list[str]]:
    """Return `rows` as strings. Text goes through `escape`, and None becomes `missing`."""

    def format_cell(cell: Cell) -> str:
        if cell is None:
            return missing
        if isinstance(cell, str):
            return escape(to_printable(cell))
        return str(cell) if isinstance(cell, int) else f"{cell:.4f}"

    return [[format_cell(cell) for cell in row] for row in rows]


def _get_alignments(rows: Rows) -> list[str]:
    """Return "right" for each numeric column of `rows`, and "left" for the others."""
    columns = zip(*rows[1:], strict=True)
    return ["left" if any(isinstance(x, str) for x in cells) else "right" for cells in columns]


def format_text_table(rows: Rows, style: str = "plain", escape: Callable[[str], str] = str) -> str:
    """Return `rows` in the tabulate format `style`, with `escape` applied to the text cells."""
    cells, alignments = _format_cells(rows, escape), _get_alignments(rows)
    return tabulate(cells, "firstrow", style, disable_numparse=True, colalign=alignments) + "\n"


def format_markdown_table(rows: Rows) -> str:
    return format_text_table(rows, "pipe", lambda text: _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text))


def format_csv_table(rows: Rows) -> str:
    file = io.StringIO()
    # A spreadsheet would evaluate a cell that starts like a formula.
    cells = _format_cells(rows, lambda text: re.sub(r"^(?=\s*[=+\-@])", "'", text), "")
    csv.writer(file).writerows(cells)
    return file.getvalue()


def escape_latex(text: str) -> str:
    return to_printable(text).translate(str.maketrans(_LATEX))


def format_latex_tabular(columns: str, heading: Sequence[str], body: Sequence[str]) -> str:
    """Return a tabular of `heading` and `body`, with booktabs rules if that package is loaded."""
    plain_rules = (
        r"\ifdefined\toprule\else\let\toprule\hline\let\midrule\hline\let\bottomrule\hline"
        r"\def\cmidrule(#1)#2{\cline{#2}}\fi"
    )
    start, end = rf"\begin{{tabular}}{{{columns}}}", r"\end{tabular}"
    lines = [plain_rules, start, r"\toprule", *heading, r"\midrule", *body, r"\bottomrule", end]
    return "\n".join(lines) + "\n"


def format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def format_latex_table(rows: Rows) -> str:
    heading, *body = (
        format_latex_row([re.sub(r"^-(?=[\d.]+$)", "$-$", cell) for cell in row])
        for row in _format_cells(rows, escape_latex, "--")
    )
    columns = "".join(alignment[0] for alignment in _get_alignments(rows))
    return format_latex_tabular(columns, [heading], body)


FORMATTERS = {".md": format_markdown_table, ".csv": format_csv_table, ".tex": format_latex_table}
