"""A network from a Keras file: its stack of LSTMs, with the embedding, the masking and the head around it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.weights.choosing import choose_stack
from lstmdbg.formats.weights.keras_files import KerasFile, KerasLayer, open_keras
from lstmdbg.formats.weights.keras_lstm import Version, activation_name, build_layer, own_config
from lstmdbg.formats.weights.keras_wiring import Wiring, is_noise, is_worth_naming, title, wire
from lstmdbg.formats.weights.loaded import HEAD_ASSUMED, OPTIMIZER_LEFT_OUT, LoadedWeights, deliver, describe
from lstmdbg.formats.weights.named import read_named
from lstmdbg.model.activations import ACTIVATIONS
from lstmdbg.model.network import Network
from lstmdbg.model.problem import Note
from lstmdbg.wording import counted, listed


def read_keras(path: Path, module: str | None) -> LoadedWeights:
    file = open_keras(path)
    if not file.layers:  # an HDF5 file of the user's own making
        return read_named(file.arrays, module)
    lstms = [layer.name for layer in file.layers if layer.kind == "LSTM"]
    if not lstms:
        others = [title(layer) for layer in file.layers if is_worth_naming(layer)]
        raise LstmdbgError(f"{path} holds no LSTM that can be run, only {listed(others, 10)}")
    wiring = wire(file, module)
    names = choose_stack(module, [name for name in wiring.layers if name in lstms], wiring.obstacle)
    stack = [wiring.layers[name] for name in names]
    network = Network(tuple(build_layer(layer, file.version) for layer in stack), readout=_readout(stack[-1]))
    notes = [describe(name, [layer]) for name, layer in zip(names, network.layers, strict=True)]
    used, mask_value = list(stack), None

    front = wiring.feeder(stack[0])
    if front and front.kind == "Embedding" and _is_plain(front):
        network, mask_value = (
            replace(network, embedding=front.weights[0]),
            0.0 if front.config.get("mask_zero") else None,
        )
        notes.append(Note("found", f"embedding {front.name}: {len(front.weights[0])} × {network.inputs}"))
        used.append(front)
    elif front and front.kind == "Masking" and front.config:
        mask_value = float(front.config["mask_value"])
        used.append(front)
    if mask_value is not None:
        notes.append(Note("found", f"masking of steps that equal {mask_value:g}"))
    if mask_value is not None and len(stack) > 1 and file.version == (3, 16, 0):
        first, *upper = network.layers
        network = replace(network, layers=(first, *(replace(layer, masked=False) for layer in upper)))
        notes.append(
            Note("found", "saved by Keras 3.16.0, which masks only the first recurrent layer; so does this run")
        )

    head, activation = _head(wiring, stack[-1], network, file.version)
    if head:
        bias = head[0].weights[1] if len(head[0].weights) > 1 else None
        network = replace(network, W_out=head[0].weights[0].T, b_out=bias, head=activation)
        notes.append(
            Note("found", f"{activation} head {head[0].name}: {network.outputs} × {network.layers[-1].outputs}")
        )
    notes += _caveats(file, wiring, stack, used + head, network)
    return deliver(network, notes, file.has_config, mask_value=mask_value)


def _readout(top: KerasLayer) -> str:
    config = own_config(top)
    if config.get("return_sequences", True):
        return "all"
    return "last" if config.get("zero_output_for_mask") and "merge_mode" not in config else "final"


def _is_plain(layer: KerasLayer) -> bool:
    """A quantised layer has whole numbers, or scales beside its weights."""
    ranks = [weight.ndim for weight in layer.weights if weight.dtype.kind == "f"]
    return len(ranks) == len(layer.weights) and ranks in ([2], [2, 1])


def _head(wiring: Wiring, top: KerasLayer, network: Network, version: Version) -> tuple[list[KerasLayer], str]:
    """The Dense layer that ends the model, with any layer that is its activation; and that activation's name."""
    dense = wiring.only_reader(top)
    if not (dense and dense.kind == "Dense" and _is_plain(dense)) or any(each.weights for each in wiring.after(dense)):
        return [], "none"
    head, activation = [dense], activation_name(own_config(dense).get("activation"), version)
    if activation == "linear" and (last := wiring.only_reader(dense)):
        config = own_config(last)
        is_plain_relu = config.get("max_value") is None and not (
            config.get("negative_slope") or config.get("threshold")
        )
        if last.kind == "Activation":
            head, activation = [dense, last], activation_name(config["activation"], version)
        elif (last.kind == "Softmax" and config["axis"] in (-1, [-1])) or (last.kind == "ReLU" and is_plain_relu):
            head, activation = [dense, last], last.kind.lower()
    fits = len(dense.weights[0]) == network.outputs and activation in (*ACTIVATIONS, "softmax")
    return (head, activation) if fits else ([], "none")


def _caveats(
    file: KerasFile, wiring: Wiring, stack: list[KerasLayer], used: list[KerasLayer], network: Network
) -> Iterator[Note]:
    if not file.has_config:
        gate = network.cells[0].activations["f"].name
        yield Note("assumed", f"{gate} gates, tanh, no masking and no go_backwards: weights alone do not record them")
        if len(chain := [name for name, layer in wiring.layers.items() if layer in used]) > 1:
            yield Note("assumed", f"the wiring of {listed(chain)}, from their order and sizes")
        if any(len(layer.cells) == 2 for layer in network.layers):
            yield Note("assumed", "the two directions are concatenated")
        if network.W_out is not None:
            yield Note("assumed", "the head has no activation; give head if it has")
            yield HEAD_ASSUMED
    for layer in stack:
        if len(layer.inputs) > 1:
            yield Note(
                "assumed", f"h0 and c0 are zero unless given: {layer.name} gets them from {listed(layer.inputs[1:])}"
            )
        if own_config(layer).get("stateful"):
            yield Note(
                "assumed", f"each batch starts afresh, though {layer.name} is stateful; give stateful to carry over"
            )
    if any(name.startswith("optimizer") for name in file.arrays):
        yield OPTIMIZER_LEFT_OUT
    if noisy := [layer.name for layer in wiring.layers.values() if is_noise(layer)]:
        yield Note("left out", f"dropout and noise, as at inference: {listed(noisy)}")
    if unused := [title(layer) for layer in wiring.layers.values() if layer not in used and is_worth_naming(layer)]:
        yield Note("left out", f"{counted(len(unused), 'other layer')}: {listed(unused)}")
