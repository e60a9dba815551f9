"""From settings to a problem: the data, the model and the training, with every default filled in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats import models
from lstmdbg.formats.arrays import read_setting
from lstmdbg.formats.data import read_data
from lstmdbg.formats.extras import id_range, with_padding, with_states
from lstmdbg.formats.source import Report, Source, refuse
from lstmdbg.formats.targets import Targets, axes_hint, read_targets
from lstmdbg.formats.weights.common import DEFAULTS_ASSUMED, OPTIMIZER_LEFT_OUT
from lstmdbg.formats.weights.loaded import LoadedWeights
from lstmdbg.model.dataset import Dataset
from lstmdbg.model.initialise import Blueprint, fresh_network, with_fresh_head
from lstmdbg.model.network import Network
from lstmdbg.model.problem import Problem
from lstmdbg.model.training import Training
from lstmdbg.settings import Settings
from lstmdbg.wording import counted, listed

_BATCH, _EPOCHS = 32, 10
_LR = {"sgd": 0.01, "adam": 0.001, "rmsprop": 0.01}
_LOSS_OF_HEAD = {"softmax": "ce", "sigmoid": "bce"}
_NEVER_THE_CAUSE = (DEFAULTS_ASSUMED, OPTIMIZER_LEFT_OUT)
_NEED_TARGETS = ("loss", "optimizer", "lr", "momentum", "eps", "weight_decay", "clip", "clip_value")


def load(settings: Settings) -> Problem:
    report = Report()
    weights = _read_weights(settings, report) if "weights" in settings else None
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
    readout = _readout(settings, body, dataset, targets, extras.get("dy"))
    head = _head(settings, body, targets)
    outputs = _fixed_outputs(body, settings) or _fresh_outputs(dataset, targets, extras.get("dy"))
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
    training = _training(settings, source, targets, network, batch, report)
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


def _read_weights(settings: Settings, report: Report) -> LoadedWeights:
    from lstmdbg.formats.weights import read_weights

    source = settings["weights"]
    weights = read_weights(source, settings.get("module"))
    report.notes += weights.notes
    return weights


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
    if dataset.vocabulary:
        return len(dataset.vocabulary)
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


def _fresh_outputs(dataset: Dataset, targets: Targets | None, dy: Any) -> int:
    if targets is None:
        return 1 if dy is None else np.atleast_1d(dy).shape[-1]
    return len(dataset.vocabulary) if dataset.vocabulary and targets.are_class_ids else targets.outputs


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


def _training(
    settings: Settings, source: Source, targets: Targets | None, network: Network, batch: int, report: Report
) -> Training:
    defaults: Mapping[str, Any] = source.defaults
    if targets is None:
        refuse(settings, _NEED_TARGETS, "without targets nothing is trained")
    usual = defaults.get("optimizer", "sgd")
    optimizer = settings.get("optimizer", "sgd" if settings.get("momentum") else usual)
    loss = "ce" if targets and targets.are_class_ids else _LOSS_OF_HEAD.get(network.head, "mse")
    filled = {
        "loss": defaults.get("loss", loss),
        "optimizer": optimizer,
        "lr": defaults.get("lr", _LR[optimizer]) if optimizer == usual else _LR[optimizer],
        "epochs": None if "iterations" in settings else defaults.get("epochs", _EPOCHS) if targets else 1,
    }
    given = {field.name: settings[field.name] for field in fields(Training) if field.name in settings}
    training = Training(**{**filled, **given, "batch": batch})
    # As in PyTorch, these are no errors.
    if training.dropout and len(network.layers) == 1:
        report.left_out("dropout: it acts between layers, and there is one layer")
    if (unused := {"adam": "momentum", "sgd": "eps"}.get(optimizer)) and settings.get(unused):
        report.left_out(f"{unused}: {optimizer} does not use it")
    return training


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
