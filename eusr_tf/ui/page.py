"""The page's layout and events, in Gradio.

Messages go to a text box. Gradio's notifications render HTML, and a file name must stay text.
"""

import contextvars
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from eusr_tf.errors import EusrError
from eusr_tf.images import formats
from eusr_tf.inference.sizes import MAX_SCALE
from eusr_tf.ui.workspace import Settings, Workspace, format_message

_MODEL_LABELS = {
    "photo": "photo: everyday photos",
    "sharp": "sharp: clean images, most detail",
    "psnr": "psnr: clean images, least distortion",
    "pcl": "pcl: the paper's method",
    "bicubic": "bicubic: no invented detail",
    "nearest": "nearest: pixel art",
}
_DENOISE_CHOICES = [
    ("The model's default", ""),
    ("auto: remove noise, keep texture", "auto"),
    ("1: remove the most", "1"),
    *((value, value) for value in ("0.75", "0.5", "0.25")),
    ("0: keep all noise", "0"),
]


def _add_controls(models: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Add the controls of `Settings`. Return them, and their events that change the image."""
    model = gr.Dropdown([(_MODEL_LABELS.get(name, name), name) for name in models], label="Model")
    scale = gr.Slider(1, MAX_SCALE, 4, step=0.5, label="Scale")
    denoise = gr.Dropdown(_DENOISE_CHOICES, label="Denoising")
    with gr.Accordion("More settings", open=False):
        fit = gr.Textbox("", label="Fit within, instead of the scale", placeholder="3840x2160")
        format_names = sorted({item.name.lower() for item in formats.BY_SUFFIX.values()})
        image_format = gr.Dropdown([("The input's", ""), *format_names], label="Format")
        wrap = gr.Checkbox(label="Tiling texture")
        separate_alpha = gr.Checkbox(label="Keep the colors under transparent pixels")
        keep_location = gr.Checkbox(label="Keep the GPS position")
    controls = [model, scale, fit, denoise, image_format, wrap, separate_alpha, keep_location]
    events = [control.change for control in (model, scale, denoise, wrap, separate_alpha)]
    return controls, [*events, fit.submit, fit.blur]


def build_page(workspace: Workspace, extra_models: Sequence[str] = ()) -> gr.Blocks:
    """Return the page. Its model list starts with `extra_models`, before the bundled ones."""

    def list_uploads(uploads: list[str] | None) -> tuple[gr.Dropdown, None]:
        choices = [(Path(upload).name, index) for index, upload in enumerate(uploads or [])]
        visible: Any = True if len(choices) > 1 else "hidden"
        return gr.Dropdown(choices or [("", 0)], value=0, visible=visible), None

    def show_comparison(
        uploads: list[str] | None, index: int, center: tuple[int, int] | None, *values: Any
    ) -> tuple[Any, Any, str]:
        if not uploads:
            return None, None, ""
        path = Path(uploads[min(index, len(uploads) - 1)])
        try:
            comparison = workspace.compare_region(path, Settings(*values), center)
        except EusrError as error:
            return None, None, format_message(error, [path])
        images = comparison.original, comparison.upscaled
        return images, comparison.overview, comparison.description

    def preload_model(model: str) -> None:
        workspace.get_upscaler(model).open_network()

    def get_clicked_point(event: gr.SelectData) -> tuple[int, int]:
        return event.index[0], event.index[1]

    def upscale_uploads(uploads: list[str] | None, *values: Any) -> tuple[list[str] | None, str]:
        if not uploads:
            return None, "Add an image first."
        # Gradio finds the request through context variables, which worker threads do not inherit.
        context, progress = contextvars.copy_context(), gr.Progress()
        paths = [Path(upload) for upload in uploads]
        try:
            result = workspace.upscale_files(
                paths, Settings(*values), lambda fraction: context.run(progress, fraction)
            )
        except EusrError as error:
            return None, format_message(error, paths)
        return [str(path) for path in result.output_paths] or None, "\n".join(result.messages)

    with gr.Blocks(title="eusr", analytics_enabled=False, fill_width=True) as page, gr.Row():
        with gr.Column(scale=1, min_width=300):
            files = gr.File(label="Images", file_count="multiple", height=140, elem_id="inputs")
            controls, events = _add_controls(list(dict.fromkeys([*extra_models, *_MODEL_LABELS])))
            with gr.Row():
                start = gr.Button("Upscale", variant="primary", min_width=80)
                stop = gr.Button("Stop", min_width=80)
            report = gr.Textbox(label="Status", interactive=False, max_lines=12)
            outputs = gr.File(label="Download", interactive=False, height=140, elem_id="outputs")
        with gr.Column(scale=2):
            slider = gr.ImageSlider(
                label="Original | upscaled. Scroll to zoom.",
                format="png",
                interactive=False,
                buttons=["fullscreen"],
                max_height=768,
                elem_id="comparison",
            )
        with gr.Column(scale=1, min_width=240):
            selected = gr.Dropdown([("", 0)], label="Image to compare", visible="hidden")
            overview = gr.Image(
                show_label=False,
                format="png",
                interactive=False,
                buttons=[],
                elem_id="overview",
            )
            gr.Markdown("Click the thumbnail to compare another region.")
            description = gr.Textbox(label="Preview", interactive=False, max_lines=8)
        center = gr.State()

        refresh: dict[str, Any] = {
            "fn": show_comparison,
            "inputs": [files, selected, center, *controls],
            "outputs": [slider, overview, description],
            "trigger_mode": "always_last",
            "show_progress_on": slider,
        }
        page.load(preload_model, controls[0], show_progress="hidden")
        gr.on(events, **refresh)
        files.change(list_uploads, files, [selected, center]).then(**refresh)
        selected.input(lambda: None, None, center).then(**refresh)
        overview.select(get_clicked_point, None, center).then(**refresh)
        start.click(upscale_uploads, [files, *controls], [outputs, report], show_progress_on=report)
        stop.click(lambda: workspace.cancelled.set(), queue=False)
    return page
