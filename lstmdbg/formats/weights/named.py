"""A network from named tensors. They record no wiring, so the head and the embedding are matched by shape."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Literal

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.weights.choosing import choose, reachable
from lstmdbg.formats.weights.loaded import (
    DEFAULTS_ASSUMED,
    HEAD_ASSUMED,
    OPTIMIZER_LEFT_OUT,
    LoadedWeights,
    deliver,
    describe,
)
from lstmdbg.formats.weights.schemes import Module, find_modules, other_kind, own_spellings
from lstmdbg.model.arrays import Array
from lstmdbg.model.network import Layer, Network
from lstmdbg.model.problem import Note
from lstmdbg.wording import counted, listed

Role = Literal["head", "embedding"]
_OWN_NAMES: dict[str, Role] = {"W_out": "head", "W_embed": "embedding"}


def read_named(given: Mapping[str, Array], module: str | None) -> LoadedWeights:
    spellings = own_spellings(given)
    respelled = {spellings.get(name, name).removesuffix(":0"): array for name, array in given.items()}
    tensors = {name: _as_meant(name, array) for name, array in respelled.items()}
    recurrent = find_modules(tensors)
    lstms = {name: each for name, each in recurrent.items() if not other_kind(each)}
    if module in recurrent and module not in lstms:
        raise LstmdbgError(f"{module} is {other_kind(recurrent[module])}, not an LSTM")
    if not lstms:
        raise LstmdbgError(_why_no_lstm(tensors, recurrent))
    matrices = _Matrices(tensors)
    names = choose(module, lstms, matrices.weights)
    stack = {name: _layers(lstms[name], tensors) for name in names if name in lstms}
    layers = [layer for part in stack.values() for layer in part]
    notes = [describe(name, part) for name, part in stack.items()]
    notes += dict.fromkeys([DEFAULTS_ASSUMED, *(note for name in stack for note in lstms[name].scheme.notes)])
    if spellings:
        notes.append(Note("assumed", listed(f"{name} is {own}" for name, own in spellings.items())))

    rivals = {}
    for name in lstms.keys() - stack.keys():
        with suppress(LstmdbgError):
            rivals[name] = lstms[name].layers()
    if strays := [name for name in names[1:-1] if name not in stack]:
        raise LstmdbgError(f"module lists an embedding, LSTMs and one head; {strays[0]} fits none of these places")

    def take(role: Role, end: str) -> list[str]:
        """The keys of the matrix at this end of `module` or, where an LSTM ends it, of the one that fits."""
        fits = matrices.fitting(role, end, layers, rivals, names) if end in stack else [end]
        if role == "head" and end in stack and (chain := matrices.chain(fits, end, layers, rivals, embedding_keys)):
            notes.append(Note("left out", f"the head, as it seems to have several layers: {listed(chain)}"))
            return []
        if len(fits) > 1:
            example = ",".join([*names, fits[-1]] if role == "head" else [fits[0], *names])
            advice = f"if one is wired straight to the LSTM, name it, as in module={example}"
            notes.append(Note("left out", f"the {role}: {listed(fits)} all fit; {advice}"))
        if len(fits) != 1:
            return []
        notes.extend(matrices.notes(role, fits[0], guessed=end in stack))
        return matrices.keys(fits[0])

    embedding_keys = take("embedding", names[0])
    head_keys = take("head", names[-1])
    if len(embedding_keys) > 1:
        raise LstmdbgError(
            f"{names[0]} has a bias, so it is no embedding; a linear layer before the LSTM cannot be run"
        )
    embedding = tensors[embedding_keys[0]] if embedding_keys else None
    W_out, b_out, *_ = *(tensors[key] for key in head_keys), None, None
    used = {*head_keys, *embedding_keys, *(lstms[name].prefix + key for name in stack for key in lstms[name].tensors)}
    notes += _unused(tensors, used)
    return deliver(Network(tuple(layers), embedding, W_out, b_out, "linear" if head_keys else "none"), notes)


class _Matrices:
    """The linear layers and embeddings beside the LSTMs."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors
        self.weights = {
            key.removesuffix(".weight"): array
            for key, array in tensors.items()
            if re.search(r"(?<!\bd)W_(out|embed)$", key)  # not a gradient saved beside the weights
            or (key.endswith(".weight") and array.ndim == 2 and array.dtype.kind == "f")
        }

    def keys(self, name: str) -> list[str]:
        """Of the weight and, where there is one, the bias."""
        pair = (name, name.replace("W_out", "b_out")) if name in self._tensors else (f"{name}.weight", f"{name}.bias")
        return [key for key in dict.fromkeys(pair) if key in self._tensors]

    def fitting(
        self, role: Role, lstm: str, layers: Sequence[Layer], rivals: Mapping[str, Sequence[Layer]], taken: list[str]
    ) -> list[str]:
        """Those that fit this LSTM, and no other LSTM whose name is as close to theirs."""
        return [
            name
            for name in self.weights
            if name not in taken
            and self._role(name, layers) == role
            and not any(
                self._role(name, theirs) == role and _kinship(name, rival) >= _kinship(name, lstm)
                for rival, theirs in rivals.items()
            )
        ]

    def chain(
        self, fits: list[str], lstm: str, layers: Sequence[Layer], rivals: Collection[str], taken: list[str]
    ) -> list[str]:
        """The layers of a deeper head: norms of the LSTM's size, a matrix that fits, and those that take its output."""
        starts = (lstm, *fits)
        earlier = set(takewhile(lambda key: not key.startswith(starts), self._tensors))

        def is_ours(name: str) -> bool:
            return all(_kinship(name, rival) <= _kinship(name, lstm) for rival in rivals)

        norms = [
            key.removesuffix(".weight")
            for key, array in self._tensors.items()
            if key.endswith(".weight") and array.shape == (layers[-1].outputs,) and key not in earlier and is_ours(key)
        ]
        by_inputs = defaultdict(list)
        for name, weight in self.weights.items():
            key = self.keys(name)[0]
            feeds_lstm = key in earlier and len(weight) == layers[0].cells[0].inputs
            if key not in taken and not feeds_lstm and "emb" not in _last_part(name) and is_ours(name):
                by_inputs[weight.shape[1:]].append(name)
        for first in (name for name in fits if not name.endswith("W_out")):
            chain = [*norms, first, *reachable(first, lambda name: by_inputs.pop(self.weights[name].shape[:1], ()))]
            if len(chain) > 1:
                return chain
        return []

    def _role(self, name: str, layers: Sequence[Layer]) -> Role | None:
        for ending, role in _OWN_NAMES.items():
            if name.endswith(ending):
                return role
        width, last_part = self.weights[name].shape[1], _last_part(name)
        fits_head = width == layers[-1].outputs and "emb" not in last_part
        fits_embedding = width == layers[0].cells[0].inputs and len(self.keys(name)) == 1
        if fits_head and fits_embedding:
            return "head" if re.search("head|out|fc|linear|dec|proj|class", last_part) else "embedding"
        return "head" if fits_head else "embedding" if fits_embedding else None

    def notes(self, role: Role, name: str, guessed: bool) -> list[Note]:
        found = Note("found", f"{role} {name}: {' × '.join(map(str, self.weights[name].shape))}")
        if not guessed or name.endswith(tuple(_OWN_NAMES)):
            return [found]
        guess = Note("assumed", f"{name} is the {role}: it alone fits the LSTM's size")
        return [found, guess, HEAD_ASSUMED] if role == "head" else [found, guess]


def _as_meant(name: str, array: Array) -> Array:
    """Hand-written LSTMs keep their biases as columns or rows, and small examples are typed in whole numbers."""
    if re.search(r"(^|[./_])[Wb]_([figoc]|out)$", name) and array.dtype == int:
        array = array.astype(float)
    is_bias = re.search(r"(^|[./_])b_([figoc]|out)$", name)
    return array.ravel() if is_bias and array.size == max(array.shape, default=1) else array


def _layers(module: Module, tensors: Mapping[str, Array]) -> list[Layer]:
    inside = [key for key in tensors if module.prefix and key.startswith(module.prefix)]
    if norms := [key for key in inside if re.search(r"norm|\bln", key.removeprefix(module.prefix))]:
        raise LstmdbgError(f"{norms[0]} marks an LSTM with normalisation inside its cell, which cannot be run")
    return module.layers()


def _last_part(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _kinship(name: str, other: str) -> int:
    """How many leading parts the two dotted names share."""
    return sum(takewhile(bool, map(str.__eq__, name.split("."), other.split("."))))


def _unused(tensors: Collection[str], used: Collection[str]) -> Iterator[Note]:
    in_use = {key[: dot.start()] for key in used for dot in re.finditer(r"\.", key)}

    def owner(key: str) -> str:
        """A short name for it that covers nothing in use."""
        layer = key.rpartition(".")[0]
        groups = filter(None, (re.sub(r"\.\d+(\..*)?$", "", layer), layer))
        return next((group for group in groups if group not in in_use), key)

    unused = [key for key in tensors if key not in used]
    others = [key for key in unused if not re.search(r"(^|\.)(state|param_groups)\.\d+\.", key)]
    if others:
        yield Note("left out", f"{counted(len(others), 'other tensor')}: {listed(map(owner, others))}")
    if len(others) < len(unused):
        yield OPTIMIZER_LEFT_OUT


def _why_no_lstm(tensors: Mapping[str, Array], recurrent: Mapping[str, Module]) -> str:
    if recurrent:
        return "the weights hold no LSTM: " + listed(
            f"{name} is {other_kind(each)}" for name, each in recurrent.items()
        )
    return (
        "the weights hold no LSTM: no tensor is named like weight_ih_l0, W_f or recurrent_kernel; "
        f"found {listed(tensors) or 'no tensors at all'}"
    )
