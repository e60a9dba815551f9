"""A network from an ONNX file: its stack of LSTM nodes, with the embedding and the head where they are plain."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.containers import require
from lstmdbg.formats.weights.choosing import choose_stack
from lstmdbg.formats.weights.loaded import LoadedWeights, deliver, describe
from lstmdbg.formats.weights.onnx_graph import MOVING, RESHAPING, Graph, Node, attributes, main_graph
from lstmdbg.formats.weights.onnx_lstm import LstmNode
from lstmdbg.formats.weights.onnx_probe import Probe
from lstmdbg.model.arrays import Array
from lstmdbg.model.network import Layer, Network
from lstmdbg.model.problem import Note
from lstmdbg.wording import listed

HEAD_OPS = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax"}
_WEIGHTED = {"Gemm", "MatMul", "Conv", "LSTM", "GRU", "RNN"}
_BOOKKEEPING = RESHAPING | {"Constant", "ConstantOfShape", "Shape", "Expand"}
_NOT_LSTMS = {"DynamicQuantizeLSTM": "a quantised LSTM", "GRU": "a GRU", "RNN": "a plain RNN"}


def read_onnx(path: Path, module: str | None) -> LoadedWeights:
    lstms = _find_lstms(path)
    built: dict[str, Layer] = {}

    def layer(name: str) -> Layer:
        if name not in built:
            built[name] = lstms[name].layer()
        return built[name]

    def obstacle(below: str, above: str) -> str | None:
        if lstms[below].graph is lstms[above].graph:
            if joined := Probe([(lstms[below], layer(below))]).as_input_of(lstms[above]):
                built[below] = joined
                return None
            if between := _between(lstms[below], lstms[above]):
                return f"{listed(between)} between them cannot be run"
        return "the one does not feed the other"

    stack = [(lstms[name], layer(name)) for name in choose_stack(module, lstms, obstacle)]
    first, last = stack[0][0], stack[-1][0]
    network = Network(tuple(each for _, each in stack), _embedding(first))
    network, rest = _with_head(network, last, Probe(stack))
    notes = [describe(lstm.name, [each]) for (lstm, _), each in zip(stack, network.layers, strict=True)]
    if network.embedding is not None:
        notes.append(Note("found", f"embedding: {len(network.embedding)} × {network.inputs}"))
    elif before := _kinds(first.graph.upstream(first.inputs["X"])):
        notes.append(Note("left out", f"before the LSTM, whose own input the data must be: {listed(before)}"))
    if network.W_out is not None:
        notes.append(Note("found", f"{network.head} head: {network.outputs} outputs, readout {network.readout}"))
    if after := _kinds(rest):
        notes.append(Note("left out", f"after the {'LSTM' if network.W_out is None else 'head'}: {listed(after)}"))
    notes += dict.fromkeys(note for lstm, _ in stack for note in lstm.notes())

    states: dict[str, Any] = {}
    for setting, role in (("h0", "initial_h"), ("c0", "initial_c")):
        by_layer = [lstm.initial(role, each) for lstm, each in stack]
        by_cell = [state for part in by_layer for state in part or ()]
        if any(part is None for part in by_layer):
            notes.append(Note("assumed", f"{setting} is zero unless given: the graph gets its {role} as it runs"))
        elif any(state.any() for state in by_cell):
            states[setting] = by_cell
    return deliver(network, notes, described=True, **states)


def _find_lstms(path: Path) -> dict[str, LstmNode]:
    onnx = require("onnx", "ONNX")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    if not model.graph.node or not model.opset_import:
        raise ValueError("it is cut short, or holds no graph")
    nodes = [(node, graph) for graph in main_graph(model, opset, path.parent).with_subgraphs() for node in graph.nodes]
    lstms: dict[str, LstmNode] = {}
    for node, graph in nodes:
        if node.op_type == "LSTM" and node.domain in ("", "ai.onnx"):
            name = node.name if node.name and node.name not in lstms else f"{node.name or 'lstm'}_{len(lstms)}"
            lstms[name] = LstmNode(name, node, graph)
    if not lstms:
        raise LstmdbgError(f"{path} holds no LSTM that can be run: {_why_no_lstm(model, [node for node, _ in nodes])}")
    return lstms


def _why_no_lstm(model: Any, nodes: list[Node]) -> str:
    kinds = [node.op_type for node in nodes]
    if others := [what for kind, what in _NOT_LSTMS.items() if kind in kinds]:
        return f"it holds {listed(others)}"
    if any(node.op_type == "LSTM" for function in model.functions for node in function.node):
        return "its LSTM is inside a function; flatten the file with onnx.inliner.inline_local_functions"
    if {"Sigmoid", "Tanh"} <= set(kinds):
        return "its Sigmoid and Tanh nodes may spell out a cell; open the weights that it was exported from"
    return f"it has only {listed(kinds)}"


def _kinds(nodes: list[Node]) -> list[str]:
    return [node.op_type for node in nodes if node.op_type not in _BOOKKEEPING]


def _after(lstm: LstmNode) -> list[Node]:
    return [node for output in lstm.node.output for node in lstm.graph.downstream(output)]


def _between(below: LstmNode, above: LstmNode) -> list[str]:
    after = {id(node) for node in _after(below)}
    nodes = [node for node in above.graph.upstream(above.inputs["X"]) if id(node) in after][::-1]
    return _kinds(nodes) or [node.op_type for node in nodes]


def _embedding(lstm: LstmNode) -> Array | None:
    graph = lstm.graph
    name = graph.source(lstm.inputs["X"], {"Identity", "Dropout"})
    if (
        (node := graph.producers.get(name))
        and node.op_type == "Transpose"
        and attributes(node).get("perm") == [1, 0, 2]
    ):
        node = graph.producers.get(graph.source(node.input[0], {"Identity", "Dropout"}))
    if node is None or node.op_type != "Gather" or attributes(node).get("axis", 0):
        return None
    return _matrix(graph, node.input[0])


def _matrix(graph: Graph, name: str) -> Array | None:
    value = graph.value(name)
    return value if value is not None and value.ndim == 2 and value.dtype.kind == "f" else None


def _with_head(network: Network, lstm: LstmNode, probe: Probe) -> tuple[Network, list[Node]]:
    """The network with its head and readout, and the nodes that follow."""
    graph, after = lstm.graph, _after(lstm)

    def reading(tensor: str) -> Network | None:
        found = probe.as_readout(tensor)
        return found and replace(network, layers=(*network.layers[:-1], found[0]), readout=found[1])

    weighted = list({id(node): node for node in after if node.op_type in _WEIGHTED}.values())
    if len(weighted) == 1 and (product := weighted[0]).op_type in ("Gemm", "MatMul"):
        if (headless := reading(product.input[0])) and (head := _head(graph, product)):
            fields, output = head
            return replace(headless, **fields), graph.downstream(output)
    elif len(graph.outputs) == 1 and (headless := reading(graph.outputs[0])):
        return headless, []
    return network, [node for node in after if node.op_type not in MOVING]


def _head(graph: Graph, product: Node) -> tuple[dict[str, Any], str] | None:
    """The fields of `Network` that describe the head, and the name of its output."""
    given, output = attributes(product), product.output[0]
    if (W := _matrix(graph, product.input[1])) is None or given.get("transA"):
        return None
    W = (W if given.get("transB") else W.T) * given.get("alpha", 1)
    bias_name = product.input[2] if len(product.input) > 2 else ""
    if not bias_name and (add := _only_reader(graph, output, "Add")):
        bias_name, output = add.input[add.input[0] == output], add.output[0]
    fields = {"W_out": W, "head": "linear"}
    if bias_name:
        if (bias := graph.value(bias_name)) is None or bias.shape not in ((), (1,), (len(W),), (1, len(W))):
            return None
        fields["b_out"] = np.broadcast_to(bias.ravel(), len(W)) * given.get("beta", 1)
    if (node := _only_reader(graph, output, *HEAD_OPS)) and (
        node.op_type != "Softmax" or _over_classes(graph, node, product)
    ):
        fields["head"], output = HEAD_OPS[node.op_type], node.output[0]
    return fields, output


def _over_classes(graph: Graph, softmax: Node, product: Node) -> bool:
    axis = attributes(softmax).get("axis", -1 if graph.opset >= 13 else 1)
    ranks = [len(info.type.tensor_type.shape.dim) for info in graph.proto.value_info if info.name == softmax.input[0]]
    return axis == -1 or [axis + 1] == ([2] if product.op_type == "Gemm" else ranks)


def _only_reader(graph: Graph, tensor: str, *kinds: str) -> Node | None:
    readers = graph.consumers[tensor]
    return readers[0] if len(readers) == 1 and readers[0].op_type in kinds and tensor not in graph.outputs else None
