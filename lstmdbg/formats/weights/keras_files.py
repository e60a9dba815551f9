"""Keras's three containers, as one list of layers. A config is only ever read as data."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lstmdbg.formats.containers import open_zip
from lstmdbg.formats.weights.hdf5 import Contents, read_hdf5
from lstmdbg.model.arrays import Array

Config = dict[str, Any]
_Weights = Callable[[list[str], list[str]], list[Array]]  # from a layer's names and its keys, outermost model first


@dataclass(frozen=True, eq=False)
class KerasLayer:
    name: str
    kind: str  # its class; that of the layer or cell inside, for a wrapper
    weights: list[Array]
    config: Config = field(default_factory=dict)
    inputs: tuple[str, ...] = ()  # names of layers; the first gives the sequence, any others a state


class KerasFile(NamedTuple):
    layers: list[KerasLayer]
    version: tuple[int, ...]
    has_config: bool
    in_order: bool
    arrays: dict[str, Array]


def open_keras(path: Path) -> KerasFile:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with open_zip(path) as archive:
            contents = read_hdf5(path, "model.weights.h5")
            config = json.loads(archive.read("config.json"))
            version = json.loads(archive.read("metadata.json"))["keras_version"]
    else:
        contents = read_hdf5(path)
        config = json.loads(contents.attributes[""].get("model_config", "{}"))
        version = contents.attributes[""].get("keras_version", "3")
    root = "model_weights" if "model_weights" in contents.attributes else ""
    in_order = "layer_names" in contents.attributes[root]
    bare, weights = _by_layer_names(contents, root) if in_order else _by_class_names(contents)
    has_config = bool(_inner_layers(config))  # a subclassed model has its wiring in code
    layers = list(_configured(config, weights, [], [], ())) if has_config else bare
    return KerasFile(layers, tuple(map(int, re.findall(r"\d+", version)[:3])), has_config, in_order, contents.arrays)


def _by_layer_names(contents: Contents, root: str) -> tuple[list[KerasLayer], _Weights]:
    """The older layout, with a group for each layer of the outermost model."""
    stored = {}
    for name in contents.attributes[root]["layer_names"]:
        group = f"{root}/{name}".lstrip("/")
        paths = {each: f"{group}/{each}" for each in contents.attributes[group].get("weight_names", ())}
        stored[name] = {each: contents.arrays[path] for each, path in paths.items() if path in contents.arrays}

    def weights(names: list[str], _: list[str]) -> list[Array]:
        own = stored.get(names[0], {})
        return [array for name, array in own.items() if len(names) == 1 or names[-1] in name.split("/")]

    return [layer for name, own in stored.items() for layer in _layers_in_group(name, own)], weights


def _layers_in_group(name: str, weights: dict[str, Array]) -> list[KerasLayer]:
    """One layer, unless the group is a nested model; then the weights' names tell its layers apart."""
    parts: dict[str, dict[str, Array]] = {}
    for path, array in weights.items():
        parts.setdefault(re.sub(r"/?((for|back)ward_.*|(lstm_cell\w*/)?[^/]*)$", "", path, count=1), {})[path] = array
    if len(parts) < 2:
        parts = {name: weights}
    return [_unconfigured(part, list(own.values()), " ".join([part, *own])) for part, own in parts.items()]


def _by_class_names(contents: Contents) -> tuple[list[KerasLayer], _Weights]:
    """The newer layout: layers/lstm_1/cell/vars/0, where lstm_1 is the second layer of class LSTM."""

    def owner(path: str) -> str:
        path = re.sub(r"(/(forward_|backward_|)layer)?(/cell)?/vars(/\d+)?$", "", path.replace("\\", "/"))
        return re.sub(r"(^|(?<=/))(layers|_layer_checkpoint_dependencies)/", "", path)

    def order(path: str) -> list[Any]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.replace("backward_", "~"))]

    stored: dict[str, list[Array]] = {}
    names = {}
    for path in sorted([*contents.attributes, *contents.arrays], key=order):
        if re.search(r"[/\\]vars(/\d+)?$", path) and not path.startswith(("optimizer", "metrics", "vars")):
            stored.setdefault(owner(path), []).extend([contents.arrays[path]] if path in contents.arrays else [])
            if not re.search(r"/(cell|\w*layer)/vars$", path) and "name" in contents.attributes.get(path, {}):
                names[owner(path)] = contents.attributes[path]["name"]
    models = {key.rpartition("/")[0] for key in stored}
    if len(set(names.values())) < len(names):
        names = {}
    keys = sorted((key for key in stored if stored[key] or key not in models), key=order)
    bare = [_unconfigured(names.get(key, key), stored[key], key.rpartition("/")[2]) for key in keys]
    return bare, lambda _, keys: stored.get("/".join(keys), [])


def _unconfigured(name: str, weights: list[Array], hint: str) -> KerasLayer:
    """Without a config, a layer is known by the shapes of its weights, or else by `hint`, its names."""
    ranks = [weight.ndim for weight in weights]
    if ranks in ([2, 2], [2, 2, 1], [2, 2, 2], [2, 2] * 2, [2, 2, 1] * 2, [2, 2, 2] * 2):
        units, columns = weights[1].shape
        kind = {4 * units: "LSTM", 3 * units: "GRU", units: "SimpleRNN"}.get(columns, "")
    elif ranks in ([2], [2, 1]):
        is_dense = ranks == [2, 1] or re.search("dense|kernel|time_distributed", hint)
        kind = "Embedding" if "embedding" in hint and ranks == [2] else "Dense" if is_dense else ""
    else:
        by_hint = {"dropout": "Dropout", "masking": "Masking", "input": "InputLayer", "gaussian_noise": "GaussianNoise"}
        by_hint["global"] = "GlobalPooling"
        kind = "" if weights else next((kind for word, kind in by_hint.items() if word in hint), "")
    return KerasLayer(name, kind, weights)


def _inner_layers(entry: Config) -> list[Config]:
    config = entry.get("config", {})
    is_model = entry.get("class_name") in ("Sequential", "Functional", "Model") or "input_layers" in config
    return [] if not is_model else config if isinstance(config, list) else config.get("layers", [])


def _configured(
    model: Config, weights: _Weights, names: list[str], keys: list[str], outer_inputs: tuple[str, ...]
) -> Iterator[KerasLayer]:
    """A model's layers, with those of nested models in their place."""
    seen: Counter[str] = Counter()
    previous = outer_inputs
    for entry in _inner_layers(model):
        kind, config = entry["class_name"], entry["config"]
        key = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        own_names, own_keys = (
            [*names, entry.get("name") or config["name"]],
            [*keys, f"{key}_{seen[key]}" if seen[key] else key],
        )
        seen[key] += 1
        name = "/".join(own_names)
        inputs = previous
        if kind == "InputLayer":
            inputs = outer_inputs
        elif "inbound_nodes" in entry:
            inputs = tuple("/".join([*names, source]) for source in _sources(entry["inbound_nodes"][:1]))
        if _inner_layers(entry):
            inner = list(_configured(entry, weights, own_names, own_keys, inputs))
            yield from inner
            yield KerasLayer(name, "Identity", [], inputs=(inner[-1].name,))
        else:
            yield KerasLayer(name, _wrapped_kind(entry), weights(own_names, own_keys), config, inputs)
        previous = (name,)


def _wrapped_kind(entry: Config) -> str:
    kind, config = entry["class_name"], entry["config"]
    if kind == "Bidirectional":
        kinds = {_wrapped_kind(config[side]) for side in ("layer", "backward_layer") if config.get(side)}
        return " and ".join(sorted(kinds))
    if kind == "TimeDistributed":
        inner = _wrapped_kind(config["layer"])
        return inner if inner in ("Dense", "Dropout", "Activation") else f"TimeDistributed {inner}"
    if kind == "RNN":
        return config["cell"]["class_name"].removesuffix("Cell")
    return "LSTM" if kind == "CuDNNLSTM" else kind


def _sources(nodes: Any) -> Iterator[str]:
    """Each [layer, call, output] in the arguments of a call. A further output, such as a state, is "layer:1"."""
    if isinstance(nodes, dict):
        nodes = [value for key, value in nodes.items() if key != "mask"]
    if not isinstance(nodes, list):
        return
    if len(nodes) >= 3 and isinstance(nodes[0], str) and isinstance(nodes[2], int):
        yield f"{nodes[0]}:{nodes[2]}" if nodes[2] else nodes[0]
        nodes = nodes[3:]
    for each in nodes:
        yield from _sources(each)
