"""The training that the settings describe, with the defaults that suit the data and the head."""

from dataclasses import fields

from lstmdbg.formats.source import Report, refuse
from lstmdbg.formats.targets import Targets
from lstmdbg.model.network import Network
from lstmdbg.model.training import Training
from lstmdbg.settings import Settings

_EPOCHS = 10
_LR = {"sgd": 0.01, "adam": 0.001, "rmsprop": 0.01}
_LOSS_OF_HEAD = {"softmax": "ce", "sigmoid": "bce"}
_NEED_TARGETS = ("loss", "optimizer", "lr", "momentum", "eps", "weight_decay", "clip", "clip_value")


def training_for(
    settings: Settings, defaults: Settings, targets: Targets | None, network: Network, batch: int, report: Report
) -> Training:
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
