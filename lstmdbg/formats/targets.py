"""What the targets' shape and type say about the read-out, the head and the loss."""

from dataclasses import dataclass

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.extras import id_range
from lstmdbg.formats.source import Report, named_shape
from lstmdbg.model.arrays import Array
from lstmdbg.model.dataset import Dataset
from lstmdbg.settings import Settings
from lstmdbg.wording import counted

_SAMPLES_LOOKED_AT = 256


@dataclass(frozen=True, eq=False)
class Targets:
    y: Array
    per_step: bool
    are_class_ids: bool
    outputs: int  # that a fresh head needs


def wants_classes(settings: Settings) -> bool:
    return settings["loss"] == "ce" if "loss" in settings else settings.get("head") == "softmax"


def axes_hint(dataset: Dataset, samples: int = 0, steps: int = 0, features: int = 0) -> str:
    """A suffix for a message that x lacks this size: its shape, and the change of axes that would give it."""
    shape = dataset.x.shape
    hint = f"; x has shape {shape}, read as ({', '.join(['samples', 'time', 'features'][: len(shape)])})"
    if shape[1:] == (features, 1):
        return f"{hint}. If it is one sequence of column vectors, give x[None, :, :, 0]"
    if shape[1] == samples:
        return f"{hint}. It looks time-major: give x.swapaxes(0, 1)"
    if shape[1] == features or shape[2:] == (steps,):
        return f"{hint}. It looks channels-first: give x.swapaxes(1, 2)"
    return hint


def read_targets(
    y: Array, per_step: bool | None, dataset: Dataset, settings: Settings, outputs: int | None, report: Report
) -> Targets:
    """`outputs` is the model's width, where the weights or the settings fix it."""
    given = y.shape
    if not 1 <= y.ndim <= 3 or len(y) != dataset.samples:
        wanted = "(samples,), (samples, outputs), (samples, time) or (samples, time, outputs)"
        hint = axes_hint(dataset, samples=len(y)) if y.ndim else ""
        raise LstmdbgError(
            f"targets have shape {given}; they must be {wanted} for {counted(dataset.samples, 'sample')}{hint}"
        )
    if per_step is None:
        per_step = _has_time_axis(y, dataset.steps, settings, outputs)
    if "readout" in settings and per_step != (settings["readout"] == "all"):
        has = "one for each step" if per_step else "one for each sample"
        raise LstmdbgError(f"the model's readout={settings['readout']} does not fit targets of shape {given}, {has}")
    if per_step and given[1] != dataset.steps:
        has = f"{dataset.steps}{axes_hint(dataset, steps=given[1])}"
        raise LstmdbgError(f"targets of shape {given} have {counted(given[1], 'step')}; the data has {has}")

    axes = ("sample", "step") if per_step else ("sample",)
    has_output_axis = y.ndim > len(axes)
    if not has_output_axis or given[-1] == 1:
        ids = y[..., 0] if has_output_axis else y
        if classes := _classes(ids, has_output_axis, dataset, settings, outputs):
            report.found(f"targets: {named_shape(given, *axes)} of class ids, up to {classes - 1:,}")
            return Targets(ids, per_step, True, max(classes, 2))
        y = ids[..., None]
    if has_output_axis:
        report.found(f"targets: {named_shape(given, *axes, 'output')}")
    else:
        report.assumed(f"targets of shape {given} are {named_shape(y.shape, *axes, 'output')}")
    return Targets(y, per_step, False, y.shape[-1])


def _has_time_axis(y: Array, steps: int, settings: Settings, outputs: int | None) -> bool:
    if y.ndim != 2 or y.shape[1] != steps:
        return y.ndim == 3
    if "readout" in settings:
        return settings["readout"] == "all"
    return steps > 1 and (outputs != steps or y.dtype.kind in "iu")


def _classes(ids: Array, has_output_axis: bool, dataset: Dataset, settings: Settings, outputs: int | None) -> int:
    """One more than the highest class id, or 0 if these targets are plain values."""
    if wants_classes(settings):
        first = ids[:_SAMPLES_LOOKED_AT]
        if ids.dtype.kind == "f" and (first > np.floor(first)).any():
            return 0
        classes = id_range(ids, dataset)[1] + 1
        # A column of 0s and 1s is the target of a single unit, even under a softmax.
        return 0 if has_output_axis and (outputs == 1 if outputs else classes <= 2) else classes
    if ids.dtype.kind == "f" or "loss" in settings or settings.get("head") in ("sigmoid", "relu") or outputs == 1:
        return 0
    if has_output_axis and outputs is None:
        return 0
    low, high = id_range(ids, dataset)
    return 0 if low < 0 and outputs is None else high + 1
