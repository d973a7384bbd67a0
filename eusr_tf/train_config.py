"""`TrainConfig`: validates the settings of a run, and derives the defaults that depend on them."""

import dataclasses
import itertools
import re
import zlib
from pathlib import Path

from eusr_tf.config import ModelConfig, expand_model_settings, get_generator_spec
from eusr_tf.errors import EusrError
from eusr_tf.plugins import is_plugin_name
from eusr_tf.settings import check_fields, coerce_fields, to_text
from eusr_tf.specs import Spec, parse_spec, split_top_level
from eusr_tf.train_fields import MODEL_FIELDS, TrainFields
from eusr_tf.train_specs import (
    DISCRIMINATORS,
    LOSSES,
    OPTIMIZERS,
    format_weighted,
    get_name,
    parse_component,
    parse_weighted,
)

# The arguments of a Keras optimizer that a setting replaces.
_OPTIMIZER_SETTINGS = {
    "learning_rate": "learning_rate",
    "gradient_accumulation_steps": "accumulation_steps",
    **dict.fromkeys(("clipnorm", "clipvalue", "global_clipnorm"), "clip_norm"),
    **dict.fromkeys(("use_ema", "ema_momentum", "ema_overwrite_frequency"), "ema_decay"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainFields):
    """Trains a generator, or resumes its run. With no flags, this is the paper's pretraining."""

    def __post_init__(self) -> None:
        coerce_fields(self)
        if self.degrade is None:
            object.__setattr__(self, "degrade", 1.0 if self.damage else 0.0)
        object.__setattr__(self, "damage", self.damage or "mild")
        check_fields(self)
        if self.backbone == "resnet18" and self.loss_names & {"vgg22", "vgg54"}:
            raise EusrError("`losses`: vgg22 and vgg54 need VGG. Use `backbone=vgg16`, or none.")
        self._check_data()
        self._check_phase()
        self._check_optimizer()
        self._check_schedule()
        if not (self.init_from or self.branch_from or self.phase == "gan"):
            if self.blend != 1:
                raise EusrError("`blend` needs a generator to start from. Pass `init_from`.")
            self.get_model_config()

    def _check_data(self) -> None:
        is_number = re.fullmatch(r"[\d.]+([eE][-+]?\d+)?", to_text(self.lr))
        if self.lr and is_number and not self.lr.is_dir():
            raise EusrError(
                f"`lr` is the directory of the LR images. Use `learning_rate={self.lr}` instead."
            )
        if (self.hr and self.data) or (self.lr and not self.hr):
            raise EusrError("Give either `data`, or `hr` with any `lr`.")

    def _check_phase(self) -> None:
        if not sum(self.discriminator_weights.values()):
            raise EusrError("`discriminator` needs a weight above 0.")
        if self.phase == "gan" and self.scales and len(set(self.scales)) > 1:
            raise EusrError("`phase=gan` trains one scale. Give one, such as `scales=4`.")
        if self.phase != "gan":
            self._require_defaults(
                ("gan_loss", "discriminator_learning_rate"), "without `phase=gan`"
            )

    def _check_optimizer(self) -> None:
        for key in ("learning_rate", "discriminator_learning_rate", "clip_norm"):
            if getattr(self, key) == 0:
                raise EusrError(f"`{key}=0` would learn nothing. Give a positive number.")
        name, arguments = self.optimizer_spec
        for key in arguments.keys() & _OPTIMIZER_SETTINGS.keys():
            raise EusrError(f"`optimizer`: remove {key}=, and set `{_OPTIMIZER_SETTINGS[key]}`.")
        if is_plugin_name(name):
            self._require_defaults(("beta1", "beta2"), f"on {name}, which takes its own arguments")

    def _require_defaults(self, keys: tuple[str, ...], condition: str) -> None:
        """Raise EusrError if one of `keys` is set, since it has no effect under `condition`."""
        for key in keys:
            if (value := getattr(self, key)) != (default := getattr(TrainFields, key)):
                raise EusrError(
                    f"`{key}={to_text(value)}` has no effect {condition}. Leave it out, or reset "
                    f"it with `{key}={to_text(default)}`."
                )

    def _check_schedule(self) -> None:
        if self.schedule == "cosine":
            self._require_defaults(("milestones", "halve_every", "cut_factor"), "on a cosine")
        if self.milestones:
            self._require_defaults(("halve_every",), "with `milestones`")
        if any(first >= second for first, second in itertools.pairwise((0, *self.milestones))):
            raise EusrError("`milestones` takes increasing positive steps, such as 500,800,900.")
        if not self.decay_steps:
            return
        if len(self.decay_steps) != 2 or not 0 <= self.decay_steps[0] < self.decay_steps[1]:
            raise EusrError("`decay_steps` takes two increasing steps, such as 500,1000.")
        if self.steps > self.decay_steps[1]:
            raise EusrError(
                f"`steps={self.steps}` is past step {self.decay_steps[1]}, where `decay_steps` "
                "takes the learning rate to zero. Lower `steps`, or start a run with a later decay."
            )

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weight of each loss, by its canonical spec."""
        default = ("c", "d", "dct") if self.phase == "gan" else ("c",)
        terms = default if self.losses is None else self.losses
        return parse_weighted(terms, LOSSES, "`losses`")

    @property
    def loss_names(self) -> set[str]:
        return set(map(get_name, self.loss_weights))

    @property
    def discriminator_weights(self) -> dict[str, float]:
        """The weight of each discriminator, by its canonical spec."""
        terms = split_top_level(self.discriminator, ",")
        return parse_weighted(terms, DISCRIMINATORS, "`discriminator`")

    @property
    def optimizer_spec(self) -> Spec:
        return parse_component(self.optimizer, OPTIMIZERS, "`optimizer`")

    @property
    def uses_vgg19(self) -> bool:
        return not self.backbone and bool(self.loss_names & {"vgg22", "vgg54"})

    @property
    def vgg16_weights(self) -> Path | None:
        """`vgg_weights`, unless that is the file of VGG-19."""
        return None if self.uses_vgg19 else self.vgg_weights

    def resolved(self) -> TrainConfig:
        """Return a copy with the defaults that depend on other settings, and canonical specs."""
        losses = format_weighted(self.loss_weights, LOSSES)
        discriminators = format_weighted(self.discriminator_weights, DISCRIMINATORS)
        model = str(parse_spec(self.model or "eusr", "`model`"))
        prefix, suffix = f"runs/{_to_file_name(model)}", f"-seed{self.seed}" if self.seed else ""
        run_dir, init_from = f"{prefix}-pretrain{suffix}", self.init_from
        if self.phase == "gan":
            init_from = init_from or (run_dir if Path(run_dir).is_dir() else f"{prefix}-pretrain")
            run_dir = "-".join([prefix, "gan", *map(_to_file_name, losses)]) + suffix
        return dataclasses.replace(
            self,
            losses=tuple(losses),
            discriminator=",".join(discriminators),
            optimizer=str(self.optimizer_spec),
            damage=str(parse_spec(self.damage, "`damage`")),
            # Stored, so that a resumed run cannot change the cosine's length.
            decay_steps=self.decay_steps or ((0, self.steps) if self.schedule == "cosine" else ()),
            metrics=tuple(map(str.lower, self.metrics)),
            best_by=self.best_by and self.best_by.lower(),
            run_dir=self.run_dir or Path(run_dir),
            init_from=init_from,
        )

    def get_model_config(self, start: ModelConfig | None = None) -> ModelConfig:
        """Return the config of the generator to train. `start` is that of `init_from`."""
        overrides = {key: getattr(self, key) for key in MODEL_FIELDS}
        overrides = expand_model_settings({k: v for k, v in overrides.items() if v is not None})
        name = get_name(self.model or (start.model if start else "eusr"))
        if is_plugin_name(name):
            for key in sorted(overrides.keys() - {"model", "scales"}):
                raise EusrError(
                    f"`{key}` does not reach {name}. Pass it as an argument of that class, as in "
                    f"`model='{name}({key}={overrides[key]!r})'`."
                )
        if self.phase == "gan" and "scales" not in overrides:
            overrides["scales"] = start.scales if start and len(start.scales) == 1 else (4,)
        if start is None:
            return ModelConfig.from_settings(overrides)
        if self.model and _is_same_architecture(parse_spec(self.model, "`model`"), start):
            overrides["model"] = start.model
        for key, value in overrides.items():
            if key != "scales" and value != getattr(start, key):
                raise EusrError(
                    f"`{key}={to_text(value)}` does not fit {self.init_from}, which has "
                    f"{key}={to_text(getattr(start, key))}. Leave it out, or change `init_from`."
                )
        return dataclasses.replace(start, **overrides)


def _is_same_architecture(spec: Spec, start: ModelConfig) -> bool:
    """Return whether `spec` names the class of `start`, and contradicts none of its arguments."""
    generator_spec = get_generator_spec(start.model)
    arguments = {key: argument.default for key, argument in generator_spec.arguments.items()}
    arguments |= start.arguments
    # The caller compares the fields, and `initializer` does not change the architecture.
    ignored_keys = () if is_plugin_name(start.name) else (*generator_spec.fields, "initializer")
    return spec.name == start.name and all(
        key in ignored_keys or (key, value) in arguments.items()
        for key, value in spec.arguments.items()
    )


def _to_file_name(term: str) -> str:
    """Return `term`, a SPEC[:WEIGHT], as part of a file name. A checksum replaces any arguments."""
    if "(" in term:
        return f"{get_name(term)}_{zlib.crc32(term.encode()):08x}"
    return term.replace(":", "_")
