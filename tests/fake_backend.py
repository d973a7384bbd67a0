"""A backend that needs no TensorFlow, for tests in which the weights are not the point."""

from scipy.ndimage import uniform_filter

from eusr_tf.inference.backends.base import Backend


class SmoothingBackend(Backend):
    """Averages each 3x3 window, applies `transform`, and repeats each pixel: an x2 denoiser."""

    scale, source, tile_size, receptive_radius = 2, "a test", 64, 1

    def __init__(self, transform=lambda values: values):
        self.transform = transform

    def run(self, lr):
        return self.transform(uniform_filter(lr, (3, 3, 1))).repeat(2, 0).repeat(2, 1)
