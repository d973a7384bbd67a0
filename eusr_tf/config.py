"""The table of built-in generators, and the configuration that rebuilds a generator."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from eusr_tf.errors import EusrError
from eusr_tf.plugins import is_plugin_name
from eusr_tf.settings import check_fields, define_setting, to_text
from eusr_tf.specs import Spec, parse_spec


class Argument(NamedTuple):
    """A constructor argument that is set only by `--model='NAME(KEY=VALUE)'`."""

    default: Any
    choices: Collection[Any]


@dataclasses.dataclass(frozen=True)
class GeneratorSpec:
    """A generator's class in `eusr_tf.models`, its published size, and its valid settings."""

    class_name: str  # A name, so that flags are validated without importing TensorFlow.
    scales: tuple[int, ...] = (4,)  # The default. Several mean that it has a branch per scale.
    filters: int = 64
    blocks: int = 80
    supported_scales: tuple[int, ...] = (2, 4, 8)
    fields: tuple[str, ...] = ("scales", "filters", "blocks")  # What it takes of `ModelConfig`.
    arguments: Mapping[str, Argument] = dataclasses.field(default_factory=dict)
    # A lower bound on its weight count, in units of a 3x3 kernel from `filters` to `filters`.
    count_kernels: Callable[[ModelConfig], float] = lambda config: config.blocks


_ALL_SCALES = (1, 2, 3, 4, 8)
_EUSR_FIELDS = ("upscale_blocks", "head_blocks", "skip", "pixel_scale", "mirror")
# The keys of a generator file's config. Their order is part of `ModelFile.compute_digest`.
_STORED_KEYS = ("model", "scales", "filters", "blocks", *_EUSR_FIELDS)

GENERATORS = {
    "eusr": GeneratorSpec(
        "EUSR",
        scales=(2, 4, 8),
        fields=("scales", "filters", "blocks", *_EUSR_FIELDS),
        arguments={"initializer": Argument("paper", ("paper", "he"))},
        count_kernels=lambda config: (
            2 * config.blocks + 5 * config.head_blocks + 8 * config.upscale_blocks
        ),
    ),
    "compact": GeneratorSpec("Compact", blocks=8, supported_scales=_ALL_SCALES),
    "srresnet": GeneratorSpec("SRResNet", blocks=16),
    "d_dbpn": GeneratorSpec("DBPN", blocks=7, count_kernels=lambda config: 12 * config.blocks),
    "ms_lapsrn": GeneratorSpec(
        "LapSRN", scales=(2, 4, 8), blocks=8, count_kernels=lambda config: 6
    ),
    "srvgg": GeneratorSpec("SRVGG", blocks=32, supported_scales=_ALL_SCALES),
    "rrdb": GeneratorSpec(
        "RRDBNet",
        blocks=23,
        supported_scales=(1, 2, 4, 8),
        arguments={"growth": Argument(32, range(1, 257)), "unshuffle": Argument(1, (1, 2, 4))},
        count_kernels=lambda config: (
            3 * config.blocks * (1 + 6 * (config.arguments.get("growth", 32) / config.filters) ** 2)
        ),
    ),
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The settings that rebuild a generator. The defaults are the paper's EUSR.

    `model` is stored in canonical form. For a built-in generator, an argument that is also a field,
    as in `compact(blocks=12)`, moves to that field, and one that equals its default is dropped.
    """

    model: str = define_setting(
        "eusr",
        f"The generator: one of {', '.join(GENERATORS)}, or your own MODULE.CLASS. Arguments go in "
        "parentheses, as in 'rrdb(growth=16)'. By default that of --init_from, or eusr.",
    )
    scales: tuple[int, ...] = define_setting(
        (2, 4, 8), "The scales to train. For eusr, by default 2,4,8, or 4 in the gan phase."
    )
    filters: int = define_setting(
        64, "The number of channels in the generator. By default 64.", 1, 1024
    )
    blocks: int = define_setting(
        80,
        "The depth of the generator: its number of residual blocks, of stages for d_dbpn, of "
        "recursions for ms_lapsrn, or of hidden convolutions for srvgg. For eusr, by default 80.",
        1,
        1000,
    )
    upscale_blocks: int = define_setting(
        2,
        "The number of residual blocks in each of EUSR's upscaling modules. By default 2.",
        0,
        100,
    )
    head_blocks: int = define_setting(
        2, "The number of 5x5 residual blocks at the start of EUSR. By default 2.", 0, 100
    )
    skip: bool = define_setting(False, "Add the bicubic upscaling to EUSR's output.")
    pixel_scale: float = define_setting(
        1.0, "The number that EUSR divides its input by. By default 1.", 1, 255
    )
    mirror: int = define_setting(
        0,
        "The symmetric padding of EUSR's input at inference, in pixels, which prevents color "
        "shifts at the border. It does not affect training. By default 0.",
        0,
        64,
    )

    def __post_init__(self) -> None:
        for key, value in expand_model_settings({"model": self.model}).items():
            object.__setattr__(self, key, value)
        object.__setattr__(self, "scales", tuple(sorted(set(self.scales))))
        for key in _STORED_KEYS[1:]:
            _check_type(key, getattr(self, key))
        check_fields(self)
        spec = get_generator_spec(self.model)
        if not self.scales or not set(self.scales) <= set(spec.supported_scales):
            raise EusrError(
                f"`scales={to_text(self.scales)}` is not supported by `model={self.name}`. Choose "
                f"from {to_text(spec.supported_scales)}. compact has {to_text(_ALL_SCALES)}."
            )
        if len(self.scales) > 1 and len(spec.scales) == 1:
            raise EusrError(f"`model={self.name}` has one scale. Give one, such as `scales=4`.")
        if "skip" not in spec.fields and (self.skip or self.pixel_scale != 1 or self.mirror):
            raise EusrError(
                "`skip`, `pixel_scale` and `mirror` belong to `model=eusr`. Leave them out."
            )

    @property
    def name(self) -> str:
        """`model` without its arguments: a key of `GENERATORS`, or a plugin's dotted name."""
        return parse_spec(self.model, "`model`").name

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments in `model`."""
        return parse_spec(self.model, "`model`").arguments

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> ModelConfig:
        """Return the config with the fields in `settings`, and the published size for the rest."""
        settings = expand_model_settings({"model": "eusr", **settings})
        spec = get_generator_spec(settings["model"])
        defaults: dict[str, Any] = {
            "scales": spec.scales,
            "filters": spec.filters,
            "blocks": spec.blocks,
        }
        return cls(**{**defaults, **settings})

    def to_header(self) -> dict[str, Any]:
        """Return the `config` entry of a generator file's header."""
        return {key: getattr(self, key) for key in _STORED_KEYS}

    def get_min_weight_count(self) -> int:
        """Return a lower bound on the weight count, to validate a file before it is built."""
        return int(9 * self.filters**2 * get_generator_spec(self.model).count_kernels(self))


def get_default_scale(scales: Collection[int]) -> int:
    """Return the member of `scales` to use when none is requested: 4, or else the largest."""
    return 4 if 4 in scales else max(scales)


def get_generator_spec(model: str) -> GeneratorSpec:
    """Return the `GeneratorSpec` of `model`, a value of --model with or without arguments."""
    name = parse_spec(model, "`model`").name
    if is_plugin_name(name):
        return GeneratorSpec(
            name, supported_scales=_ALL_SCALES, fields=("scales",), count_kernels=lambda config: 0
        )
    if name not in GENERATORS:
        raise EusrError(
            f"`model={name}` is unknown. Choose from {', '.join(GENERATORS)}, or give your own "
            "class as MODULE.CLASS."
        )
    return GENERATORS[name]


def expand_model_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings`, some fields of `ModelConfig`, with its "model" validated and canonical.

    `{"model": "rrdb(blocks=6, growth=32)"}` becomes `{"model": "rrdb", "blocks": 6}`.
    """
    expanded = dict(settings)
    if "model" not in settings:
        return expanded
    name, arguments = parse_spec(settings["model"], "`model`")
    spec = get_generator_spec(name)
    if is_plugin_name(name):
        if "scale" in arguments:
            raise EusrError(f"`model`: the scale of {name} is set by `scales`. Remove scale=.")
        return expanded | {"model": str(Spec(name, arguments))}
    for key, value in list(arguments.items()):
        if key in spec.fields:
            value = _check_type(key, arguments.pop(key))
            if expanded.setdefault(key, value) != value:
                raise EusrError(
                    f"`{key}={to_text(expanded[key])}` contradicts `model={settings['model']}`. "
                    "Give the value once."
                )
        elif key not in spec.arguments:
            known_keys = ", ".join((*spec.fields, *spec.arguments))
            raise EusrError(f"`model`: {name} has no argument '{key}'. Choose from {known_keys}.")
        elif _check_argument(key, value, spec.arguments[key]) == spec.arguments[key].default:
            del arguments[key]
    return expanded | {"model": str(Spec(name, arguments))}


def _check_type(key: str, value: Any) -> Any:
    """Return `value` in the type of the field `key`, or raise if it has another type."""
    expected_type = type(getattr(ModelConfig, key))
    if key == "scales":
        value = tuple(value) if isinstance(value, list | tuple) else (value,)
        if all(type(scale) is int for scale in value):
            return value
    elif type(value) is expected_type or (expected_type, type(value)) == (float, int):
        return expected_type(value)
    raise EusrError(f"`model`: {key}={value!r} is invalid. Expected {expected_type.__name__}.")


def _check_argument(key: str, value: Any, argument: Argument) -> Any:
    """Return `value`, or raise if it is not among the choices of `argument`."""
    choices = argument.choices
    if type(value) is type(argument.default) and value in choices:
        return value
    if isinstance(choices, range):
        raise EusrError(f"`model`: {key}={value!r} is invalid. Use {choices[0]} to {choices[-1]}.")
    raise EusrError(f"`model`: {key}={value!r} is invalid. Choose from {choices}.")
