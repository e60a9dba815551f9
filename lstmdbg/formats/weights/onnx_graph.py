"""An ONNX graph's wiring, and the values that follow from its constants by moving elements about."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.containers import require
from lstmdbg.formats.weights.choosing import reachable
from lstmdbg.formats.weights.tensors import to_numpy
from lstmdbg.limits import FILE_BYTES, check_bytes
from lstmdbg.model.arrays import Array

Node = Any

RESHAPING = {"Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
MOVING = RESHAPING | {"Slice", "Split", "Gather", "Concat"}
_EVALUATED = MOVING | {"Constant", "Shape", "ReduceSum", "ReduceMean", "ReduceProd", "Mul"}
_LARGEST_SHAPE = 64  # elements in a constant that might describe a shape


def attributes(node: Node) -> dict[str, Any]:
    helper = require("onnx", "ONNX").helper
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Graph:
    """The main graph or a subgraph, which also sees the names of the graphs around it."""

    def __init__(self, proto: Any, opset: int, folder: Path, outer: "Graph | None" = None) -> None:
        self.proto, self.opset, self.folder = proto, opset, folder
        self.nodes: list[Node] = list(proto.node)
        self.outputs = [output.name for output in proto.output]
        self.producers: dict[str, Node] = dict(outer.producers) if outer else {}
        self._stored: dict[str, Any] = dict(outer._stored) if outer else {}
        self.store(proto.initializer)
        self.consumers: dict[str, list[Node]] = defaultdict(list)
        self._bytes = 0
        for node in self.nodes:
            self.producers |= {name: node for name in node.output if name}
            if node.op_type == "Constant" and "value" in (given := attributes(node)):
                self._stored[node.output[0]] = given["value"]
            for name in filter(None, node.input):
                self.consumers[name].append(node)

    def store(self, tensors: Iterable[Any]) -> None:
        self._stored |= {tensor.name: tensor for tensor in tensors}

    def with_subgraphs(self) -> Iterator["Graph"]:
        yield self
        for node in self.nodes:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from Graph(attribute.g, self.opset, self.folder, self).with_subgraphs()

    def upstream(self, name: str) -> list[Node]:
        """The nodes that a tensor's values come from, nearest first."""
        names = [name, *reachable(name, lambda each: _data_inputs(self.producers.get(each)))]
        return [self.producers[each] for each in names if each in self.producers]

    def downstream(self, name: str) -> list[Node]:
        def readers(each: str) -> list[Node]:
            return [node for node in self.consumers[each] if node.op_type != "Shape"]

        names = reachable(name, lambda each: (output for node in readers(each) for output in node.output))
        return [node for each in (name, *names) for node in readers(each)]

    def source(self, name: str, through: set[str]) -> str:
        """The tensor that reaches `name` through these kinds of node."""
        for _ in self.producers:  # bounded, since a damaged graph may have a cycle
            if name in self.producers and self.producers[name].op_type in through:
                name = self.producers[name].input[0]
            else:
                break
        return name

    def value(self, name: str, known: dict[str, Array | None] | None = None) -> Array | None:
        """None when it takes real computation, or an input that is not `known`. Results are added to `known`."""
        known = {} if known is None else known
        pending = [name]
        while pending:
            wanted = pending.pop()
            node = self.producers.get(wanted)
            if wanted in self._stored and known.get(wanted) is None:
                known[wanted] = self._load(self._stored[wanted])
            elif node is None or node.op_type not in _EVALUATED or node.domain not in ("", "ai.onnx"):
                known.setdefault(wanted, None)
            elif wanted not in known:
                known[wanted] = None
                pending += [wanted, *(each for each in node.input if each and each not in known)]
            elif known[wanted] is None:
                inputs = {each: array for each in node.input if (array := known.get(each)) is not None}
                if all(each in inputs for each in node.input if each):
                    known |= self._run(node, inputs)
        return known[name]

    def fills_with_zeros(self, constant_of_shape: Node) -> bool:
        return not any(self._load(fill).any() for fill in attributes(constant_of_shape).values())

    def _run(self, node: Node, inputs: Mapping[str, Array]) -> dict[str, Array]:
        from onnx import ValueInfoProto, helper
        from onnx.reference import ReferenceEvaluator

        operands = [inputs[each] for each in node.input if each]
        if node.op_type == "Dropout":
            return {node.output[0]: operands[0]}
        # A bare node would be run at the newest opset, not at the file's.
        alone = helper.make_graph([node], "", [], [ValueInfoProto(name=name) for name in node.output])
        try:
            self._spend(_most_bytes(node, operands))
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(alone, opsets={node.domain: self.opset}).run(None, dict(inputs))
        except LstmdbgError:
            raise
        except Exception:  # the node does not take tensors of these sizes
            return {}
        return {name: to_numpy(each) for name, each in zip(node.output, results, strict=False)}

    def _load(self, tensor: Any) -> Array:
        onnx = require("onnx", "ONNX")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
            file = (self.folder / location).resolve()
            if not file.is_relative_to(self.folder.resolve()):
                raise LstmdbgError(f"{tensor.name} is stored in {location}, outside the model's folder")
            if not file.is_file():
                raise LstmdbgError(f"{tensor.name} is stored in {location}, which is missing from {self.folder}")
            check_bytes(str(file), file.stat().st_size, FILE_BYTES)
        return to_numpy(onnx.numpy_helper.to_array(tensor, str(self.folder)))

    def _spend(self, size: int) -> None:
        self._bytes += size
        check_bytes("the graph's constants", self._bytes, FILE_BYTES)


def main_graph(model: Any, opset: int, folder: Path) -> Graph:
    """With inferred shapes. Inference copies its input several times over, so it gets the weights' sizes alone."""
    onnx, given = require("onnx", "ONNX"), model.graph
    outline = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    for part in ("node", "input", "output", "value_info"):
        getattr(outline.graph, part).extend(getattr(given, part))
    for each in given.initializer:
        hollow = onnx.TensorProto(name=each.name, dims=each.dims, data_type=each.data_type)
        outline.graph.initializer.append(hollow if math.prod(each.dims) > _LARGEST_SHAPE else each)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        outline = onnx.shape_inference.infer_shapes(outline)
    graph = Graph(outline.graph, opset, folder)
    graph.store(given.initializer)
    return graph


def _data_inputs(node: Node | None) -> list[str]:
    return [] if node is None or node.op_type == "Shape" else [name for name in node.input if name]


def _most_bytes(node: Node, operands: list[Array]) -> int:
    """A bound on what the node allocates."""
    if node.op_type == "Gather":
        data, indices = operands
        return data.nbytes // data.shape[attributes(node).get("axis", 0)] * indices.size
    if node.op_type == "Mul":
        return 8 * math.prod(np.broadcast_shapes(*(each.shape for each in operands)))
    return sum(each.nbytes for each in operands)
