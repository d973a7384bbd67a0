"""eusr ui"""

import dataclasses
import time
import warnings
import webbrowser

from eusr_tf.cli.shared_flags import define_fast_path_flag, define_plugin_flag
from eusr_tf.settings import check_fields, define_setting
from eusr_tf.ui.server import serve_page


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Opens a page on this computer that upscales images and compares them with the originals."""

    model: tuple[str, ...] = define_setting(
        (),
        "Training runs or model files to offer beside the bundled models, with commas between "
        "them. The first one is selected.",
        repeats=True,
    )
    port: int | None = define_setting(
        None, "The port on 127.0.0.1. By default the first free one from 7860.", 1, 65_535
    )
    browser: bool = define_setting(True, "Open the page in the default browser.")
    plugin: tuple[str, ...] = define_plugin_flag()
    fast_path: bool = define_fast_path_flag()


def run(options: Options) -> None:
    check_fields(options)
    warnings.filterwarnings("ignore", module="gradio")  # About its own use of FastAPI.
    with serve_page(options.port, options.model, options.plugin, options.fast_path) as url:
        print(f"The page is at {url}. Press Ctrl-C to stop.", flush=True)
        if options.browser:
            webbrowser.open(url)
        while True:
            time.sleep(3600)  # Unlike waiting on a lock, Ctrl-C interrupts this on Windows too.
