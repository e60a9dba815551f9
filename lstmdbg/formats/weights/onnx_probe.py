"""What a graph does with an LSTM's output.

Exporters spell the same reshaping in many ways, and a wrong reshape looks much like a right one. So the nodes are
not matched by pattern: random numbers go through them, and the result is compared with what a layer would give.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lstmdbg.formats.weights.onnx_lstm import LstmNode
from lstmdbg.model.arrays import Array
from lstmdbg.model.network import Layer

_ANY_SIZES = (3, 2)  # time, batch
_MOST_ELEMENTS = 50_000_000
_MERGES: dict[str, Callable[..., Array]] = {"sum": np.sum, "ave": np.mean, "mul": np.prod}


class Probe:
    """Of the last LSTM in `stack`."""

    def __init__(self, stack: Sequence[tuple[LstmNode, Layer]]) -> None:
        self._lstm, self._layer = stack[-1]
        all_sizes = dict.fromkeys([_ANY_SIZES, *(_declared_sizes(lstm) for lstm, _ in stack)])
        units = sum(layer.outputs for _, layer in stack)
        self._trials = [
            _trial(stack, steps, batch) for steps, batch in all_sizes if steps * batch * units <= _MOST_ELEMENTS
        ]

    def as_input_of(self, above: LstmNode) -> Layer | None:
        """The layer whose output is exactly what `above` reads."""
        for value, layer, readout, expected in self._readings(above.inputs["X"]):
            expected = expected.swapaxes(0, 1) if above.batch_first else expected
            if readout == "all" and value.shape == expected.shape and _same(value, expected):
                return layer
        return None

    def as_readout(self, tensor: str) -> tuple[Layer, str] | None:
        for value, layer, readout, expected in self._readings(tensor):
            if value.shape[-1:] == expected.shape[-1:] and (
                _same(value, expected) or _same(value, expected.swapaxes(0, 1))
            ):
                return layer, readout
        return None

    def _readings(self, tensor: str) -> Iterator[tuple[Array, Layer, str, Array]]:
        """The tensor's value, beside each (time, batch, units) that it might be."""
        for known, Y, Y_h in self._trials:
            if (value := self._lstm.graph.value(tensor, known)) is None:
                continue
            for layer in _variants(self._layer):
                steps = _output(layer, Y)
                for readout, expected in (("all", steps), ("last", steps[-1:]), ("final", _output(layer, Y_h[None]))):
                    yield value, layer, readout, expected


def _variants(layer: Layer) -> list[Layer]:
    if len(layer.cells) == 1:
        # Only go_backwards flips. Of a forward layer, a flip would pass off the first step as the last.
        return [layer, replace(layer, flip_output=True)] if layer.cells[0].reverse else [layer]
    return [layer, *(replace(layer, merge=merge) for merge in ("sum", "ave", "mul"))]


def _output(layer: Layer, Y: Array) -> Array:
    merged = np.concatenate(list(Y.swapaxes(0, 1)), axis=2) if layer.merge == "concat" else _MERGES[layer.merge](Y, 1)
    return merged[::-1] if layer.flip_output else merged


def _same(value: Array, expected: Array) -> bool:
    return value.size == expected.size and np.allclose(value.ravel(), expected.ravel(), rtol=1e-6, atol=0)


def _trial(
    stack: Sequence[tuple[LstmNode, Layer]], steps: int, batch: int
) -> tuple[dict[str, Array | None], Array, Array]:
    """Random outputs for every LSTM, by tensor name; and the last one's Y and Y_h, time first."""
    random = np.random.default_rng(0)
    known: dict[str, Array | None] = {}
    for lstm, layer in stack:
        shape = (steps, len(layer.cells), batch, layer.cells[0].hidden)
        Y, Y_h = random.random(shape, np.float32), random.random(shape[1:], np.float32)
        outputs = (
            {"Y": Y.transpose(2, 0, 1, 3), "Y_h": Y_h.swapaxes(0, 1)} if lstm.batch_first else {"Y": Y, "Y_h": Y_h}
        )
        known |= {tensor: outputs[role] for role, tensor in lstm.outputs.items()}
    return known, Y, Y_h


def _declared_sizes(lstm: LstmNode) -> tuple[int, int]:
    """A graph exported for one size of input may have that size written into its reshapes."""
    proto = lstm.graph.proto
    for info in (*proto.input, *proto.value_info):
        if info.name == lstm.inputs["X"] and len(dims := info.type.tensor_type.shape.dim) == 3:
            steps, batch = (dims[1], dims[0]) if lstm.batch_first else dims[:2]
            return max(0, steps.dim_value) or _ANY_SIZES[0], max(0, batch.dim_value) or _ANY_SIZES[1]
    return _ANY_SIZES
