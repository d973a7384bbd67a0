"""`evaluate`: checks every method and set, then scores them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eusr_tf.errors import EusrError
from eusr_tf.evaluation import naming, outputs
from eusr_tf.evaluation.jobs import EvaluationJob, compute_set_scores
from eusr_tf.evaluation.methods import (
    ImageFunction,
    is_function,
    resolve_models,
    resolve_sr_directories,
)
from eusr_tf.evaluation.samples import find_samples
from eusr_tf.evaluation.score_file import write_scores
from eusr_tf.inference.model_spec import Model
from eusr_tf.metrics.scorer import Scorer
from eusr_tf.metrics.selection import MetricArgument, select_metrics
from eusr_tf.storage.files import read_permissions

type OneOrMany[T] = T | Sequence[T] | None


def evaluate(
    hr: OneOrMany[str | Path] = None,
    *,
    lr: OneOrMany[str | Path] = None,
    model: OneOrMany[Model | ImageFunction] = None,
    sr: OneOrMany[str | Path] = None,
    metrics: OneOrMany[MetricArgument] = None,
    scale: int | None = None,
    protocol: str = "paper",
    self_ensemble: bool = False,
    perception: OneOrMany[float] = None,
    denoise: float | str | None = None,
    preserve_tone: bool = True,
    output: str | Path | None = None,
    save_dir: str | Path | None = None,
    overwrite: bool = False,
    name: OneOrMany[str] = None,
    plugins: OneOrMany[str] = (),
    fast_path: bool = True,
    vgg_weights: str | Path | None = None,
) -> Any:
    """Return the scores of `model`, or of the directory `sr`, as the dict in a score file.

    The arguments are the flags of `eusr evaluate`. `model` may also be a Keras model, or any
    function from an RGB array to an RGB array, and `metrics` may contain functions. If `hr`, `lr`,
    `model`, `sr` or `perception` is a list, the result is a list, ordered by method and then set.
    """
    returns_list = any(isinstance(value, list | tuple) for value in (hr, lr, model, sr, perception))
    hr, lr, models, sr, names, perceptions = map(_to_list, (hr, lr, model, sr, name, perception))
    if bool(models) == bool(sr):
        raise EusrError("Give either `model`, to upscale and score, or `sr`, to score SR images.")
    settings = {
        "self_ensemble": self_ensemble,
        "denoise": denoise,
        "preserve_tone": preserve_tone,
        "fast_path": fast_path,
    }
    changes_output = self_ensemble or perceptions or denoise is not None or not preserve_tone
    model_arguments = "`self_ensemble`, `perception`, `denoise` and `preserve_tone`"
    if sr and (lr or save_dir or changes_output):
        raise EusrError(f"`lr`, `save_dir`, {model_arguments} require `model`.")
    if changes_output and any(map(is_function, models)):
        raise EusrError(f"`model` is a function, so pass {model_arguments} to `load` instead.")
    if not (hr or lr or sr):
        raise EusrError("`hr` is missing. Give a directory, Set5, Set14, BSD100 or Urban100.")
    if scale is not None and (scale < 1 or scale % 1):
        raise EusrError(f"`scale={scale}` is out of range. Use an integer, such as 1, 2 or 4.")
    selected_metrics = select_metrics(
        None if metrics is None else _to_list(metrics), has_hr=bool(hr)
    )

    if sr:
        methods = resolve_sr_directories(sr, names, scale)
    else:
        methods = resolve_models(models, perceptions, names, scale, settings, _to_list(plugins))
    scale = methods[0].scale
    sets = naming.resolve_named_sets(hr, lr)
    scorer = Scorer(selected_metrics, protocol=protocol, scale=scale, vgg_weights=vgg_weights)

    jobs, samples = [], {}
    for method in methods:
        for set_name, (hr_directory, lr_directory) in sets.items():
            sr_directory = method.sr_directory
            if sr_directory and len(sets) > 1:  # The layout that `save_dir` produces.
                sr_directory /= naming.make_file_names([set_name])[0]
            if sr_directory or set_name not in samples:
                samples[set_name] = find_samples(hr_directory, lr_directory, sr_directory, scale)
            jobs.append(EvaluationJob(method, set_name, samples[set_name], scorer))
    if save_dir:
        outputs.plan_image_outputs(Path(os.path.expanduser(save_dir)), jobs, overwrite=overwrite)
    if output:
        outputs.plan_score_outputs(os.fspath(output), jobs, overwrite=overwrite)

    results = []
    for method in methods:
        function = method.open_model()  # Only one network is kept in memory.
        for job in (job for job in jobs if job.method is method):
            results.append(compute_set_scores(job, function))
            if job.score_path:  # At once, so that a later failure loses no finished work.
                permissions = read_permissions(*job.list_input_paths())
                write_scores(
                    job.score_path,
                    results[-1],
                    permissions=permissions,
                    replace=job.replaces_scores,
                )
    return results if returns_list else results[0]


def _to_list(value: Any) -> Any:
    """Return `value`, which is None, one item or a sequence, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
