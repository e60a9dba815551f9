"""A model's architecture and weights, as readers deliver them and writers take them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lstmdbg.model.activations import DEFAULT_ACTIVATIONS, Activation
from lstmdbg.model.arrays import Array

GATES = "figo"


def reorder(blocks: Array, source: str, target: str) -> Array:
    """Rearrange the gate blocks along the first axis, for instance from "ifgo" to "figo"."""
    by_gate = dict(zip(source, np.split(blocks, len(source)), strict=True))
    return np.concatenate([by_gate[gate] for gate in target])


@dataclass(frozen=True, eq=False)
class Cell:
    """One direction of one layer. Gate blocks are stacked in the order f, i, g, o."""

    W: Array  # (4 * hidden, outputs + inputs), acting on [h_prev, x]
    biases: tuple[Array, ...] = ()  # each (4 * hidden,); PyTorch and ONNX train two, and their sum acts
    projection: Array | None = None  # (outputs, hidden)
    peepholes: Array | None = None  # (3, hidden), for f, i, o
    reverse: bool = False
    activations: Mapping[str, Activation] = field(default_factory=lambda: DEFAULT_ACTIVATIONS)  # of f, i, g, o, c

    @classmethod
    def from_blocks(cls, order: str, on_x: Array, on_h: Array, biases: Sequence[Array] = (), **rest: Any) -> "Cell":
        """From a framework's (4H, I) input and (4H, H) recurrent weights, whose gates come in `order`."""
        W = reorder(np.concatenate([on_h, on_x], axis=1), order, GATES)
        return cls(W, tuple(reorder(bias, order, GATES) for bias in biases), **rest)

    @cached_property
    def hidden(self) -> int:
        return len(self.W) // 4

    @cached_property
    def outputs(self) -> int:
        return self.hidden if self.projection is None else len(self.projection)

    @cached_property
    def inputs(self) -> int:
        return self.W.shape[1] - self.outputs

    @property
    def direction(self) -> str:
        return "reverse" if self.reverse else "forward"


@dataclass(frozen=True, eq=False)
class Layer:
    """One cell, or a forward and a reverse one. Outputs are aligned to input time and are zero at padding."""

    cells: tuple[Cell, ...]
    merge: Literal["concat", "sum", "ave", "mul"] = "concat"
    hold_output: bool = False  # Keras: a padded step repeats the last output
    flip_output: bool = False  # Keras's go_backwards: the output stays reversed in time
    masked: bool = True  # false if the layer takes padding for real steps

    @cached_property
    def outputs(self) -> int:
        return sum(cell.outputs for cell in self.cells) if self.merge == "concat" else self.cells[0].outputs


@dataclass(frozen=True, eq=False)
class Network:
    layers: tuple[Layer, ...]
    embedding: Array | None = None  # (vocabulary, inputs); without one, token ids become one-hot vectors
    W_out: Array | None = None  # (outputs, the last layer's outputs)
    b_out: Array | None = None
    head: str = "none"  # the activation after W_out; "none" goes with no W_out
    readout: str = "all"

    @property
    def cells(self) -> list[Cell]:
        """Bottom layer first, forward before reverse. A cell's index here is its `lane`."""
        return [cell for layer in self.layers for cell in layer.cells]

    @cached_property
    def inputs(self) -> int:
        return self.layers[0].cells[0].inputs

    @cached_property
    def outputs(self) -> int:
        return self.layers[-1].outputs if self.W_out is None else len(self.W_out)
