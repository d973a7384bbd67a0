"""Pretrained weights of the metrics and the backbones, fetched on first use."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.storage import downloads

log = logging.getLogger(__name__)

_HUB_FILE = "model.safetensors"

# The path under EUSR_ASSETS: the repository, commit and path on GitHub, and the hash.
METRIC_FILES = {
    "niqe/modelparameters.mat": (
        "roimehrez/PIRM2018/d585552a22b4eb95ddcb23a6edb74a0a3a5d6fbf/utils/niqe_release/modelparameters.mat",
        "sha256:fa2aa4d12dd9595c3fb6bf8b4e1a15c79d5d1469238d0901c88dead195be578d",
    ),
    "ma/model.mat": (
        "chaoma99/sr-metric/51218dbd5a1a5827cec9259b2fe0024b0b8702d4/model.mat",
        "git:a852aefb6a49e52703044fee4fa60c3f5b8d5adc",
    ),
    "lpips/vgg.pth": (
        "richzhang/PerceptualSimilarity/082bb24f84c091ea94de2867d34c4544f68e0963/lpips/weights/v0.1/vgg.pth",
        "sha256:a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",
    ),
    "dists/alpha_beta.mat": (
        "dingkeyan93/DISTS/1267d8cb626c98706db3697422701c56a85ebf2e/weights/alpha_beta.mat",
        "sha256:90447fefecaa702c515273759329713aa488a893782a030d1677fdde3c8e2d74",
    ),
}


class BackboneSpec(NamedTuple):
    """torchvision's ImageNet weights, as `model.safetensors` on the Hugging Face hub."""

    title: str
    repository: str
    revision: str
    sha256: str
    megabytes: int
    prefixes: tuple[str, ...]  # Of the arrays that are read. The classifier is most of a file.
    parameter_count: int  # Of those arrays. It distinguishes the network from deeper ones.


BACKBONES = {
    "vgg16": BackboneSpec(
        "VGG-16",
        "timm/vgg16.tv_in1k",
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
        megabytes=553,
        prefixes=("features.",),
        parameter_count=14_714_688,
    ),
    "resnet18": BackboneSpec(
        "ResNet-18",
        "timm/resnet18.tv_in1k",
        "bbd144b3e5565108aad885f145491d11bc6ce807",
        "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
        megabytes=47,
        prefixes=("conv1.", "bn1.", "layer1.", "layer2.", "layer3."),
        parameter_count=2_787_264,
    ),
}


def fetch_metric_weights(name: str) -> Path:
    """Return the path of the file `name`, a key of `METRIC_FILES`, downloading it on first use."""
    source, expected_hash = METRIC_FILES[name]
    path = downloads.get_assets_directory() / name
    return downloads.fetch_file(path, downloads.get_github_url(source), expected_hash)


def load_backbone_weights(name: str, file: str | Path | None = None) -> dict[str, np.ndarray]:
    """Return the convolution weights of the backbone `name`, by torchvision's keys.

    They come from the safetensors `file` if one is given, and otherwise from the hub's cache.
    """
    from safetensors import SafetensorError, safe_open

    backbone = BACKBONES[name]
    path = Path(file).expanduser() if file else _fetch_from_hub(backbone)
    hint = (
        f"Give the file https://huggingface.co/{backbone.repository}/resolve/"
        f"{backbone.revision}/{_HUB_FILE}."
    )
    if not path.is_file():
        raise EusrError(f"There is no file {path} with {backbone.title}'s weights. {hint}")
    try:
        with safe_open(path, "numpy") as arrays:
            weights = {
                key: arrays.get_tensor(key).astype(np.float32, copy=False)
                for key in arrays.keys()  # noqa: SIM118  # It is not a mapping.
                if key.startswith(backbone.prefixes) and not key.endswith("num_batches_tracked")
            }
    except (OSError, SafetensorError, TypeError) as error:
        raise EusrError(f"{path} cannot be read as safetensors ({error}). {hint}") from error
    if sum(array.size for array in weights.values()) != backbone.parameter_count:
        raise EusrError(f"{path} does not contain torchvision's {backbone.title}. {hint}")
    return weights


def _fetch_from_hub(backbone: BackboneSpec) -> Path:
    """Return the verified file of `backbone` in the hub's cache, downloading it on first use."""
    import huggingface_hub as hub

    subject = f"{backbone.title}'s weights ({backbone.megabytes} MB)"
    path = hub.try_to_load_from_cache(backbone.repository, _HUB_FILE, revision=backbone.revision)
    if not isinstance(path, str):
        hint = (
            f"Fetch them with: hf download {backbone.repository} {_HUB_FILE} "
            f"--revision {backbone.revision}"
        )
        if downloads.is_offline():
            raise EusrError(f"{subject} are missing, and EUSR_OFFLINE is set. {hint}")
        log.warning("Downloading %s from %s on Hugging Face.", subject, backbone.repository)
        try:
            path = hub.hf_hub_download(backbone.repository, _HUB_FILE, revision=backbone.revision)
        except Exception as error:  # The hub's HTTP clients have no base class in common.
            raise EusrError(
                f"{subject} could not be downloaded ({type(error).__name__}). {hint}"
            ) from error
    if not downloads.has_hash(Path(path), f"sha256:{backbone.sha256}"):
        raise EusrError(
            f"{Path(path).resolve()} is not {backbone.title}'s published file: its hash differs. "
            "Delete it, and it will be downloaded again."
        )
    return Path(path)
