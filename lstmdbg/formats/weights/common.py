"""What the readers share: checks of shapes, the choice among several LSTMs, and the wording of notes."""

import importlib
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.weights.loaded import LoadedWeights
from lstmdbg.model.activations import DEFAULT_ACTIVATIONS
from lstmdbg.model.arrays import Array
from lstmdbg.model.network import Layer, Network
from lstmdbg.model.problem import Note
from lstmdbg.wording import did_you_mean, listed

DEFAULTS_ASSUMED = Note("assumed", "sigmoid gates and tanh: the weights do not record activations")
OPTIMIZER_LEFT_OUT = Note("left out", "the saved optimizer's state and learning rate; optimizer and lr set those here")


def require(package: str, kind: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise LstmdbgError(f"{kind} files need the {package} package: pip install {package}") from error


def checked(name: str, array: Array, *shape: int | None) -> Array:
    """The array, if it holds floats of this shape; None stands for any size but 0."""
    if array.dtype.kind != "f":
        raise LstmdbgError(f"{name} does not hold 16, 32 or 64-bit floats: quantised weights cannot be run")
    if (
        array.ndim != len(shape)
        or not array.size
        or any(want not in (None, got) for want, got in zip(shape, array.shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise LstmdbgError(f"{name} has shape {array.shape}, where this LSTM needs ({wanted})")
    return array


def choose(module: str | None, lstms: Collection[str], others: Collection[str] = ()) -> list[str]:
    """The names that `module` lists, each in full or by its end or its start. It may pick among `others` too."""
    if module is None:
        if len(lstms) > 1:
            raise LstmdbgError(
                f"the weights hold {len(lstms)} LSTMs: {listed(lstms, 20)}. Choose one with module, "
                "or list those that feed each other, bottom first and separated by commas"
            )
        return list(lstms)
    known = [*lstms, *others]
    chosen = []
    for part in [module] if module in known else map(str.strip, module.split(",")):
        matches = [part] if part in known else [name for name in known if name.endswith((f".{part}", f"/{part}"))]
        matches = matches or [name for name in lstms if name.startswith((f"{part}.", f"{part}/"))]
        if len(matches) != 1:
            hint = did_you_mean(part, matches or known)
            problem = "is ambiguous" if matches else "names no LSTM"
            raise LstmdbgError(f"module {part!r} {problem}: the weights hold {listed(lstms, 20)}{hint}")
        chosen += matches
    return chosen if set(chosen) & set(lstms) else choose(None, lstms) + chosen


def choose_stack(module: str | None, lstms: Collection[str], obstacle: Callable[[str, str], str | None]) -> list[str]:
    """Where the wiring is known, all the LSTMs by default. `obstacle` says why one does not feed the next."""
    names = list(lstms) if module is None else choose(module, lstms)
    for below, above in pairwise(names):
        if reason := obstacle(below, above):
            raise LstmdbgError(
                f"{below} and {above} cannot be run as one stack: {reason}. Choose with module: {listed(lstms, 20)}"
            )
    return names


def reachable(start: str, neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    """Nearest first, and without `start`."""
    order, seen = [start], {start}
    for name in order:
        fresh = [each for each in dict.fromkeys(neighbours(name)) if each not in seen]
        seen.update(fresh)
        order += fresh
    return order[1:]


def describe(name: str, layers: Sequence[Layer]) -> Note:
    cell = layers[0].cells[0]
    unusual = {gate: each.name for gate, each in cell.activations.items() if each != DEFAULT_ACTIVATIONS[gate]}
    traits = [
        f"{cell.inputs} inputs",
        f"{len(layers)} layers of {cell.hidden} units" if len(layers) > 1 else f"{cell.hidden} units",
        "bidirectional" if len(layers[0].cells) == 2 else "reverse" if cell.reverse else "",
        "" if cell.projection is None else f"projected to {cell.outputs}",
        "" if cell.peepholes is None else "peepholes",
        "" if cell.biases else "no bias",
        "" if layers[0].merge == "concat" else f"merged by {layers[0].merge}",
        *(
            f"{name} on {' '.join(g for g in unusual if unusual[g] == name)}"
            for name in dict.fromkeys(unusual.values())
        ),
    ]
    return Note("found", f"LSTM {name}: {', '.join(filter(None, traits))}")


def deliver(network: Network, notes: Iterable[Note], described: bool = False, **rest: Any) -> LoadedWeights:
    """The last step of every reader: check that the parts fit together, and find their type.

    `described` means that the file records the model, and not only its weights.
    """
    for depth, (below, above) in enumerate(pairwise(network.layers), 1):
        if any(cell.inputs != below.outputs for cell in above.cells):
            raise LstmdbgError(
                f"layer {depth} takes {above.cells[0].inputs} inputs, but the layer below it gives {below.outputs}"
            )
    for depth, layer in enumerate(network.layers):
        if len({(cell.inputs, layer.merge == "concat" or cell.outputs) for cell in layer.cells}) > 1:
            raise LstmdbgError(f"the two directions of layer {depth} differ in size")
    if network.embedding is not None:
        checked("the embedding", network.embedding, None, network.inputs)
    if network.W_out is not None:
        checked("the head's weight", network.W_out, None, network.layers[-1].outputs)
    if network.b_out is not None:
        checked("the head's bias", network.b_out, network.outputs)
    dtype = np.dtype(f"f{min(8, max(cell.W.itemsize for cell in network.cells))}")
    stated = {"activation", "gate_activation"}
    if network.W_out is not None:
        stated |= {"head", "readout"}
    elif network.readout != "all":  # any read-out can be taken from a bare LSTM that gives all its steps
        stated.add("readout")
    return LoadedWeights(network, dtype, tuple(notes), frozenset(stated if described else ()), **rest)
