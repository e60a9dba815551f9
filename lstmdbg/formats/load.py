"""From settings to a problem: the data, the model and the training, with every default filled in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats import models
from lstmdbg.formats.arrays import read_setting
from lstmdbg.formats.data import read_data
from lstmdbg.formats.extras import id_range, with_padding, with_states
from lstmdbg.formats.source import Report, Source, refuse
from lstmdbg.formats.targets import Targets, axes_hint, read_targets
from lstmdbg.formats.training import training_for
from lstmdbg.formats.weights import read_weights
from lstmdbg.formats.weights.loaded import DEFAULTS_ASSUMED, HEAD_ASSUMED, OPTIMIZER_LEFT_OUT, LoadedWeights
from lstmdbg.model.dataset import Dataset
from lstmdbg.model.initialise import Blueprint, fresh_network, with_fresh_head
from lstmdbg.model.network import Network
from lstmdbg.model.problem import Problem
from lstmdbg.model.training import Training
from lstmdbg.settings import Settings
from lstmdbg.wording import counted, listed

_BATCH = 32
_NEVER_THE_CAUSE = (DEFAULTS_ASSUMED, HEAD_ASSUMED, OPTIMIZER_LEFT_OUT)


def load(settings: Settings) -> Problem:
    weights = read_weights(settings["weights"], settings.get("module")) if "weights" in settings else None
    report = Report([*weights.notes] if weights else [])
    loaded = None if weights is None else models.adapt(weights, settings, report)
    if weights is not None and loaded is not None:
        settings = {**_stated(weights, loaded), **settings}
        if "data" not in settings and (samples := max(map(len, weights.h0 or weights.c0 or ()), default=1)) > 1:
            settings = {"batch": samples, **settings}  # random input must have as many as the stored state
    source = read_data(settings, loaded, report)

    extras = {name: state for name in ("h0", "c0") if (state := getattr(weights, name, None)) is not None}
    extras |= source.extras
    extras |= {name: read_setting(settings, name, report) for name in ("lengths", "h0", "c0") if name in settings}
    names = {name: getattr(source, name) for name in ("features", "target_names", "vocabulary", "locate")}
    dataset = with_padding(Dataset(source.x, **names), extras, settings.get("mask_value"), report)

    with explained_by(report):
        body = _blueprint(settings, dataset, report) if loaded is None else _fit_to_inputs(loaded, dataset, report)
        targets = _targets(settings, source, body, dataset, report)
    dataset = replace(dataset, y=None if targets is None else targets.y)

    dtype = np.dtype(settings.get("dtype", "float64" if weights is None else weights.dtype))
    batch = min(settings.get("batch", source.defaults.get("batch", _BATCH)), dataset.samples)
    dy = np.atleast_1d(extras["dy"]) if "dy" in extras else None
    readout = _readout(settings, body, dataset, targets, dy)
    head = _head(settings, body, targets)
    outputs = _fixed_outputs(body, settings) or (targets.outputs if targets else 1 if dy is None else dy.shape[-1])
    models.Footprint.of(body).check(outputs * (head != "none"), dataset.steps, batch, readout == "all", dtype)

    network = fresh_network(body) if isinstance(body, Blueprint) else body
    if head != "none" and network.W_out is None:
        init, seed = settings.get("init", "xavier"), settings.get("seed", 0)
        network = with_fresh_head(network, outputs, init, seed, source.defaults.get("head_scale"))
        if loaded is not None:
            report.assumed(f"a fresh head of {counted(outputs, 'output')}, as the weights have none")
    elif loaded is not None:
        refuse(settings, ["init"], "the weights are loaded, not drawn")
    network = replace(network, head=head, readout=readout)
    dataset = with_states(dataset, extras, network, report)
    training = training_for(settings, source.defaults, targets, network, batch, report)
    if dataset.upstream is not None:
        training = replace(training, loss="given")
    _note_defaults(settings, network, dataset, training, report)
    return Problem(network, dataset, training, dtype, tuple(report.notes))


@contextmanager
def explained_by(report: Report) -> Iterator[None]:
    """Where the parts do not fit, the cause is often something that was assumed or left out on the way."""
    try:
        yield
    except LstmdbgError as error:
        notes = [note for note in report.notes if note.kind != "found" and note not in _NEVER_THE_CAUSE]
        raise LstmdbgError("\n".join([str(error), *(f"  {note.kind}: {note.text}" for note in notes)])) from None


def _stated(weights: LoadedWeights, network: Network) -> dict[str, Any]:
    """What the file says counts as a setting."""
    stated: dict[str, Any] = {name: getattr(network, name) for name in weights.stated & {"head", "readout"}}
    if network.W_out is None:
        stated.pop("head", None)
    return stated if weights.mask_value is None else {**stated, "mask_value": weights.mask_value}


def _input_width(dataset: Dataset) -> int:
    """The number of features, or the least vocabulary that holds every token id."""
    if not dataset.has_tokens:
        return dataset.x.shape[2]
    low, high = id_range(dataset.x, dataset)
    if low < 0:
        advice = f"give mask_value={low} if it is padding, or save the data as floats if it is no ids"
        raise LstmdbgError(f"token id {low} is negative; {advice}")
    return high + 1


def _blueprint(settings: Settings, dataset: Dataset, report: Report) -> Blueprint:
    body = models.blueprint(settings, _input_width(dataset), dataset.has_tokens)
    if dataset.has_tokens and not dataset.vocabulary:
        report.assumed(f"a vocabulary of {body.inputs:,}, {'embedded' if body.embedding else 'one-hot'}")
    return body


def _fit_to_inputs(network: Network, dataset: Dataset, report: Report) -> Network:
    width = _input_width(dataset)
    if dataset.has_tokens:
        known = network.inputs if network.embedding is None else len(network.embedding)
        if width > known:
            raise LstmdbgError(f"token id {width - 1:,} is out of range: the weights take ids 0 to {known - 1:,}")
        if network.embedding is None:
            report.assumed(f"token ids are one-hot vectors of {known:,}, as the weights have no embedding")
        return network
    if width != network.inputs:
        more = f" ({listed(dataset.features)})" if dataset.features else axes_hint(dataset, features=network.inputs)
        raise LstmdbgError(f"the weights take {counted(network.inputs, 'feature')}, but the data has {width}{more}")
    if network.embedding is not None:
        report.left_out("the embedding: the data is numbers, not token ids, and goes straight to the LSTM")
    return replace(network, embedding=None)


def _fixed_outputs(body: Network | Blueprint, settings: Settings) -> int | None:
    """The model's width, unless it gets a fresh head."""
    if isinstance(body, Blueprint):
        return body.widths[-1] if settings.get("head") == "none" else None
    return body.outputs if body.W_out is not None or settings.get("head", "none") == "none" else None


def _targets(
    settings: Settings, source: Source, body: Network | Blueprint, dataset: Dataset, report: Report
) -> Targets | None:
    if source.y is None:
        return None
    fixed, remarks = _fixed_outputs(body, settings), Report()
    targets = read_targets(source.y, source.per_step, dataset, settings, fixed, remarks)
    headless = _head(settings, body, targets) == "none"
    # Labels that a head is too narrow for are a fault to be debugged, so they run.
    fits = (not headless or targets.outputs <= (fixed or 0)) if targets.are_class_ids else targets.outputs == fixed
    if fixed is None or fits:
        report.notes += remarks.notes
        return targets
    are_implied = source.per_step is not None and "target" not in settings  # by a task, a table or a text
    if are_implied and settings.get("head") == "none":
        return None
    advice = [f"head={'sigmoid' if settings.get('loss') == 'bce' else 'linear'} adds a fresh head"] * headless
    advice += ["target= picks columns"] * bool(source.target_names)
    advice += ["head=none runs forward only" if are_implied else "without targets it runs forward only"]
    if headless and isinstance(body, Network):
        advice.append("lstmdbg.watch follows the whole of a PyTorch model in your own loop")
    problem = f"targets of shape {source.y.shape} need {counted(targets.outputs, 'output')}"
    raise LstmdbgError(
        "; ".join([f"{problem}, but the model{', which has no head,' * headless} gives {fixed}", *advice])
    )


def _readout(settings: Settings, body: Network | Blueprint, dataset: Dataset, targets: Targets | None, dy: Any) -> str:
    if "readout" in settings:
        return settings["readout"]
    if targets is None and dy is None:
        return body.readout if isinstance(body, Network) else "all"
    if dy.ndim == 3 if targets is None else targets.per_step:
        return "all"
    reverse = any(body.directions if isinstance(body, Blueprint) else (cell.reverse for cell in body.cells))
    return "final" if reverse or dataset.real_steps(slice(1)) is not None else "last"


def _head(settings: Settings, body: Network | Blueprint, targets: Targets | None) -> str:
    head = body.head if isinstance(body, Network) else "none" if targets is None else "linear"
    return settings.get("head", "sigmoid" if head == "linear" and settings.get("loss") == "bce" else head)


def _note_defaults(settings: Settings, network: Network, dataset: Dataset, training: Training, report: Report) -> None:
    values: dict[str, Any] = {}
    if "weights" not in settings:
        values = {"hidden": network.cells[0].hidden, "init": "xavier"}
    values |= {"head": network.head, "readout": network.readout}
    names = ["batch"] if dataset.y is None else ["loss", "optimizer", "lr", "batch", "epochs"]
    values |= {name: getattr(training, name) for name in names}
    if assumed := [f"{name}={value}" for name, value in values.items() if name not in settings and value is not None]:
        report.assumed(" ".join(assumed))
    if dataset.y is None and dataset.upstream is None:
        report.assumed("no targets: forward only")
