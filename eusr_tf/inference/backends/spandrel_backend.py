"""Runs PyTorch weights, as on OpenModelDB, through spandrel, which detects their architecture."""

import functools
import math
import warnings
from pathlib import Path

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.inference.backends.external import ExternalBackend, make_gray_image
from eusr_tf.model_io.extras import import_extra


class SpandrelBackend(ExternalBackend):
    def __init__(self, files: tuple[Path, ...]) -> None:
        from eusr_tf.model_io.state_dict import read_state_dict

        super().__init__(files)
        spandrel = import_extra("spandrel", "torch", self.source)
        self._torch = import_extra("torch", "torch", self.source)
        # spandrel's own reader would also open TorchScript, which is code.
        arrays = read_state_dict(files[0])
        try:
            state_dict = {name: self._torch.from_numpy(array) for name, array in arrays.items()}
            with warnings.catch_warnings(action="ignore"):  # Deprecations in the architectures.
                self._model = spandrel.ModelLoader().load_from_state_dict(state_dict)
        except Exception as error:  # A variant of a known architecture can fail in any way.
            raise EusrError(
                f"{self.source} has an unknown architecture: spandrel {spandrel.__version__} "
                "cannot build a network for its weights. Upgrade spandrel, or use the model's "
                ".onnx file."
            ) from error
        model = self._model.eval()
        if model.purpose not in ("SR", "Restoration"):
            reason = f"it is {model.architecture.name}, made for {model.purpose}"
            raise self.make_unsupported_error(reason)
        if (model.input_channels, model.output_channels) != (3, 3):
            reason = f"it maps {model.input_channels} channels to {model.output_channels}"
            raise self.make_unsupported_error(reason)
        self.scale = model.scale
        # spandrel itself pads each input to the size that the architecture needs.
        self.grid = math.lcm(model.size_requirements.multiple_of, self.grid)
        self.parameters = sum(weight.numel() for weight in model.model.parameters())

    @functools.cached_property
    def flops(self) -> int:  # type: ignore[override]
        from torch.utils.flop_counter import FlopCounterMode

        size = max(64, self.grid)
        with FlopCounterMode(display=False) as counter:
            self.run(make_gray_image(size, size))
        return counter.get_total_flops() // size**2

    def infer(self, image: np.ndarray) -> np.ndarray:
        batch = self._torch.from_numpy(image).permute(2, 0, 1)[None]
        return self._model(batch)[0].permute(1, 2, 0).numpy()
