"""What the plots and the crop figures share: text escaping and encoding."""

import io

import matplotlib
from matplotlib.figure import Figure

from eusr_tf.reports.tables import to_printable

FIGURE_FORMATS = ("png", "pdf")


def escape_text(text: str) -> str:
    """Return `text` in a form that Matplotlib does not parse as mathematics."""
    return to_printable(text).replace("$", r"\$")


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` encoded in `file_format`, without a creation date."""
    file = io.BytesIO()
    dpi, metadata = (200, {"CreationDate": None}) if file_format == "pdf" else (120, None)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers reject the default, Type 3.
        figure.savefig(file, format=file_format, dpi=dpi, metadata=metadata)
    return file.getvalue()
