"""eusr train"""

import dataclasses
from typing import ClassVar

from eusr_tf.cli.parsing import list_presets
from eusr_tf.settings import define_setting
from eusr_tf.storage.run_paths import RunPaths
from eusr_tf.train_config import TrainConfig
from eusr_tf.train_fields import REMOVED_SETTINGS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TrainConfig):
    __doc__ = TrainConfig.__doc__
    removed_flags: ClassVar[dict[str, str]] = REMOVED_SETTINGS

    preset: tuple[str, ...] = define_setting(
        (),
        "A named set of flags, which later presets and other flags override. It is one of "
        f"{', '.join(list_presets())}.",
        repeats=True,
        heading="Giving the settings",
    )
    dry_run: bool = define_setting(False, "Validate the settings, print them and stop.")


def run(options: Options) -> None:
    """Train as `options` specifies, or print the resolved settings if it is a dry run."""
    from eusr_tf.training.run_directory import TrainingRun
    from eusr_tf.training.train import train

    names = (field.name for field in dataclasses.fields(TrainConfig))
    config = TrainConfig(**{name: getattr(options, name) for name in names})
    if options.dry_run:
        print(TrainingRun(config).format_flagfile(), end="")
    else:
        print(f"The generator is {RunPaths(train(config)).generator}")
