"""Finds the methods that are one model at several `perception` values."""

from typing import NamedTuple

from eusr_tf.evaluation.naming import PERCEPTION_SUFFIX
from eusr_tf.reports.grouping import MethodScores


class CurvePoint(NamedTuple):
    label: str  # That of the curve.
    perception: float


def find_curve_points(methods: list[MethodScores]) -> dict[str, CurvePoint]:
    """Return, by method name, a point for each of `methods` that lies on a curve."""
    groups: dict[frozenset[str], dict[str, float]] = {}
    for method in methods:
        recipes = [run["recipe"] for run in method.runs]
        if not all(recipes):
            continue
        perception = recipes[0]["perception"]
        if perception is None:  # The model itself, which for psnr is where its blend starts.
            perception = 0 if recipes[0]["model"] == "psnr" else 1
        keys = ("model", "self_ensemble", "denoise", "preserve_tone")
        settings = frozenset(repr([recipe[key] for key in keys]) for recipe in recipes)
        groups.setdefault(settings, {})[method.name] = perception

    points: dict[str, CurvePoint] = {}
    for perceptions in groups.values():
        if len(set(perceptions.values())) < 2:
            continue
        label = _make_curve_label(perceptions)
        points |= {name: CurvePoint(label, value) for name, value in perceptions.items()}
    return points


def _make_curve_label(perceptions: dict[str, float]) -> str:
    """Return the common stem of the names in `perceptions`, or else the first and last name."""
    names = sorted(perceptions, key=perceptions.__getitem__)
    stems = {name.partition(PERCEPTION_SUFFIX)[0] for name in names}
    return f"{stems.pop()}, by perception" if len(stems) == 1 else f"{names[0]} to {names[-1]}"
