"""The paper's Table 1, and the check that scores are comparable with it."""

from eusr_tf.evaluation.score_file import Scores
from eusr_tf.metrics.protocol import PAPER
from eusr_tf.storage.digests import compute_digest

# BSD100 is the one set whose rows could be found.
PUBLISHED_METRICS = ("rmse", "psnr", "ssim", "pi")
PUBLISHED_BSD100 = {
    "HR": (None, None, None, 2.2974),
    "SRGAN": (16.3332, 25.1762, 0.6408, 2.3513),
    "EUSR-PCL": (13.0691, 27.1131, 0.7043, 3.2417),
    "SRResNet-VGG22": (14.1260, 26.3218, 0.6940, 5.1833),
    "EUSR": (12.3966, 27.7129, 0.7418, 5.2552),
    "D-DBPN": (12.4434, 27.6711, 0.7397, 5.4331),
    "MS-LapSRN": (12.7599, 27.4153, 0.7306, 5.6138),
    "Bicubic": (14.5413, 25.9566, 0.6693, 6.9948),
}

# See `_compute_set_digest`.
_BSD100_HR_DIGEST = "3bf6393d2dd1fb52"
_BSD100_LR_DIGESTS = ("366650714c759fa9", "cf0ac7a52e07eb81")  # The set's LR files, and computed.


def is_published_setting(scores: Scores) -> bool:
    """Return whether `scores` are of BSD100, with bicubic x4 inputs, under the paper's protocol.

    A directory of SR images does not record its inputs, which are then assumed to be bicubic.
    """
    return (
        scores["protocol"] == f"x4, {PAPER}"
        and _compute_set_digest(scores, "hr_pixels") == _BSD100_HR_DIGEST
        and _compute_set_digest(scores, "lr_pixels") in (None, *_BSD100_LR_DIGESTS)
    )


def _compute_set_digest(scores: Scores, key: str) -> str | None:
    """Return the digest of the sorted pixel digests under `key`, or None if one is missing."""
    digests = [source[key] for source in scores["sources"].values()]
    return compute_digest("".join(sorted(digests)), 16) if all(digests) else None
