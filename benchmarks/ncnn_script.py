"""The shortest script that upscales a file with ncnn: python ncnn_script.py PARAM INPUT OUTPUT"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import ncnn
import numpy as np
from PIL import Image


def load_upscaler(param_path: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from uint8 to uint8, which runs the model on the whole image."""
    network = ncnn.Net()
    network.opt.num_threads = os.process_cpu_count()
    network.opt.use_bf16_storage = network.opt.use_fp16_storage = False
    network.load_param(param_path)
    network.load_model(str(Path(param_path).with_suffix(".bin")))

    def upscale(lr: np.ndarray) -> np.ndarray:
        planes = np.ascontiguousarray(lr.transpose(2, 0, 1), np.float32) / 255
        with network.create_extractor() as extractor:
            extractor.input(network.input_names()[0], ncnn.Mat(planes))
            sr = np.asarray(extractor.extract(network.output_names()[0])[1])
        return (sr.clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0)

    return upscale


if __name__ == "__main__":
    param_path, input_path, output_path = sys.argv[1:]
    output = load_upscaler(param_path)(np.asarray(Image.open(input_path)))
    Image.fromarray(output).save(output_path, quality=95)
