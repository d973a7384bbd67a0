"""Serving the page on the loopback interface, from a temporary directory."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from eusr_tf.errors import EusrError
from eusr_tf.ui.workspace import Workspace


@contextlib.contextmanager
def serve_page(
    port: int | None = None,
    models: Sequence[str] = (),
    plugins: Sequence[str] = (),
    fast_path: bool = True,
) -> Iterator[str]:
    """Yield the page's URL while it is served. On exit, all uploads and outputs are removed.

    `port` defaults to the first free one from 7860. `models` are offered before the bundled ones.
    """
    with tempfile.TemporaryDirectory(prefix="eusr-ui-") as directory:
        workspace = Workspace(Path(directory), plugins, fast_path)
        for model in models:
            workspace.get_upscaler(model)  # Rejects a bad model before the server starts.
        # Gradio's variables could share the page, expose directories or enable analytics.
        for name in [name for name in os.environ if name.startswith("GRADIO_")]:
            del os.environ[name]
        os.environ.update(GRADIO_TEMP_DIR=directory, GRADIO_ANALYTICS_ENABLED="False")
        try:
            import gradio as gr
        except ImportError as error:
            raise EusrError(
                f'The page needs Gradio ({error}). In the clone, run: pip install ".[ui]"'
            ) from error
        from eusr_tf.ui.page import build_page

        page = build_page(workspace, models)
        try:
            _, url, _ = page.launch(
                server_name="127.0.0.1",
                server_port=port,
                share=False,
                ssr_mode=False,
                prevent_thread_lock=True,
                quiet=True,
                footer_links=[],
                run_history=False,
                enable_monitoring=False,
                theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            )
        except OSError as error:
            raise EusrError(f"Port {port or 7860} is not available. Set another `port`.") from error
        try:
            yield url
        finally:
            workspace.cancelled.set()
            page.close(verbose=False)
