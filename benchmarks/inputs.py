"""Writes the benchmarks' images and models. Random weights take as long as trained ones."""

import itertools
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from eusr_tf.config import ModelConfig

MODELS = {
    "paper": ModelConfig("eusr", (4,)),
    "narrow": ModelConfig("eusr", (4,), filters=32, blocks=16, upscale_blocks=1),
    "minimal": ModelConfig("compact", (4,), filters=8, blocks=1),
    "srvgg": ModelConfig("srvgg", (4,), blocks=32),
    "rrdb": ModelConfig("rrdb", (4,), blocks=23),
}
TINY_MODELS = {
    **MODELS,
    "paper": ModelConfig("eusr", (4,), filters=8, blocks=1, upscale_blocks=0, head_blocks=0),
    "narrow": MODELS["minimal"],
    "srvgg": ModelConfig("srvgg", (4,), blocks=1),
    "rrdb": ModelConfig("rrdb", (4,), blocks=1),
}


def make_image(size: str) -> np.ndarray:
    """Return a photograph from scikit-image, cropped or padded symmetrically to WIDTHxHEIGHT."""
    width, height = map(int, size.split("x"))
    photo = np.asarray(Image.open(str(resources.files("skimage") / "data/coffee.png")))
    photo = photo[:height, :width]
    padding = (0, height - photo.shape[0]), (0, width - photo.shape[1]), (0, 0)
    return np.pad(photo, padding, "symmetric")


def write_image(size: str, suffix: str) -> str:
    """Write the image of `size` in the format of `suffix`, and return its name. A PNG has alpha."""
    image, name = Image.fromarray(make_image(size)), f"{size}{suffix}"
    if suffix == ".png":
        image.putalpha(Image.radial_gradient("L").resize(image.size))
    if suffix == ".heic":
        import pillow_heif

        image = pillow_heif.from_pillow(image)
    image.save(name, quality=90)
    return name


def write_models(is_tiny: bool) -> None:
    """Write each model for eusr_tf and for its peers, and cache its program."""
    import peer_networks
    from safetensors.numpy import save_file

    from eusr_tf.model_io.model_file import ModelFile
    from eusr_tf.model_io.pytorch_layouts import to_state_dict
    from eusr_tf.program.__main__ import trace_config
    from eusr_tf.program.cache import get_cache_path
    from eusr_tf.storage.files import write_text

    rng, configs = np.random.default_rng(0), TINY_MODELS if is_tiny else MODELS

    def make_weight(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * np.float32(0.5 / np.prod(shape[:-1]) ** 0.5)

    for name, config in configs.items():
        program = trace_config(config)
        write_text(get_cache_path(config), program.to_json())
        weights = {key: make_weight(*shape) for key, shape in program.weight_shapes.items()}
        if name in ("srvgg", "rrdb"):
            state_dict = to_state_dict(ModelFile(config, weights))
            save_file(
                {k: np.ascontiguousarray(v) for k, v in state_dict.items()}, f"{name}.safetensors"
            )
        else:
            ModelFile(config, weights).write(Path(f"{name}.npz"))
    paper = peer_networks.build_eusr(*get_eusr_sizes(configs["paper"]))
    peer_networks.write_ncnn(paper, Path("paper.param"))
    general = peer_networks.build_real_esrgan(configs["srvgg"].blocks)
    peer_networks.write_ncnn(general, Path("general.param"))

    vgg, widths = {}, (3, *[64] * 2, *[128] * 2, *[256] * 3, *[512] * 6)
    indices = 0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28
    for index, (inputs, outputs) in zip(indices, itertools.pairwise(widths), strict=True):
        vgg[f"features.{index}.weight"] = (3 * make_weight(3, 3, inputs, outputs)).T.copy()
        vgg[f"features.{index}.bias"] = make_weight(outputs)
    save_file(vgg, "vgg16.safetensors")


def get_eusr_sizes(config: ModelConfig) -> tuple[int, int, int, int]:
    return config.filters, config.blocks, config.upscale_blocks, config.head_blocks
