"""The networks, as subclassed Keras models of standard layers."""

import importlib
from typing import Any

from eusr_tf.models.compact import Compact
from eusr_tf.models.dbpn import DBPN
from eusr_tf.models.discriminators import Discriminator, FeatureDiscriminator, PatchDiscriminator
from eusr_tf.models.eusr import EUSR
from eusr_tf.models.lapsrn import LapSRN
from eusr_tf.models.rrdb import RRDBNet
from eusr_tf.models.srresnet import SRResNet
from eusr_tf.models.srvgg import SRVGG
from eusr_tf.models.unet import UNetDiscriminator

__all__ = [
    "DBPN",
    "EUSR",
    "SRVGG",
    "Compact",
    "Discriminator",
    "FeatureDiscriminator",
    "LapSRN",
    "PatchDiscriminator",
    "RRDBNet",
    "SRResNet",
    "UNetDiscriminator",
]


def __getattr__(name: str) -> Any:
    """Import `load_generator` lazily: it reads files, so it is defined in a higher layer."""
    if name == "load_generator":
        return importlib.import_module("eusr_tf.model_io.loading").load_generator
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
