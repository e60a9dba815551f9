"""Small seeded set-ups that between them have every feature of the engine."""

from dataclasses import replace

import numpy as np

from lstmdbg import Debugger
from lstmdbg.debugger.session import Session
from lstmdbg.model.tensors import tensors_of


def random_settings(seed, **fixed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    samples, steps, outputs = pick(2, 3, 5), pick(1, 3, 4, 5), pick(1, 2, 3)
    layers, readout = pick(1, 1, 2, 3), pick("all", "all", "last", "final")
    head, loss = pick(
        ("linear", "mse"), ("linear", "sse"), ("relu", "mse"), ("sigmoid", "bce"), ("softmax", "ce"), ("linear", "ce")
    )
    settings = {
        "hidden": ",".join(str(pick(3, 4, 5)) for _ in range(layers)),
        "init": pick("xavier", "torch", "orthogonal"),
        "readout": readout,
        "head": head,
        "loss": loss,
        "batch": pick(2, samples),
        "seed": seed,
        "iterations": 3,
        "lr": 0.05,
    }
    positions = (samples, steps) if readout == "all" else (samples,)
    settings["targets"] = random.random((*positions, outputs + (loss == "ce")))
    if loss == "ce":
        settings["targets"] = settings["targets"].argmax(axis=-1)
        settings["targets"].flat[0] = outputs
    settings["data"] = random.normal(size=(samples, steps, pick(1, 2, 4)))
    sometimes = [
        pick({"bidirectional": True}, {"bidirectional": True}, {"reverse": True}),
        {"projection": 2},
        {"peepholes": True},
        {"bias": False},
        {"lengths": random.integers(1, steps + 1, samples)},
        {"dropout": 0.3},
        {"data": random.integers(0, 4, (samples, steps)), "embedding": 3},
        {"activation": pick("swish", "softsign", "g:elu"), "gate_activation": pick("sigmoid", "f:hard_sigmoid")},
        {"shuffle": True},
        {"stateful": True},
        pick({"optimizer": "adam"}, {"optimizer": "rmsprop", "momentum": 0.5}, {"momentum": 0.9}),
        {"weight_decay": 0.1},
        pick({"clip": 0.05}, {"clip_value": 0.01}),
    ]
    for option in sometimes:
        if random.random() < 0.35:
            settings |= option
    return settings | fixed


def rough_debugger(seed, **fixed):
    """No parameter is zero, and layers have the merges and outputs that only a file can ask for."""
    dbg, random = Debugger(**random_settings(seed, **fixed)), np.random.default_rng(seed)
    problem = dbg.shell.session.problem

    def rough(array):
        return None if array is None else random.normal(scale=0.6, size=array.shape)

    def rough_cell(cell):
        weights = {name: rough(getattr(cell, name)) for name in ("W", "projection", "peepholes")}
        return replace(cell, biases=tuple(map(rough, cell.biases)), **weights)

    layers = [
        replace(layer, cells=tuple(map(rough_cell, layer.cells)), hold_output=random.random() < 0.3)
        for layer in problem.network.layers
    ]
    W_out = problem.network.W_out
    if len(layers[-1].cells) == 2 and (merge := random.choice(["concat", "sum", "ave", "mul"])) != "concat":
        layers[-1], W_out = replace(layers[-1], merge=merge), W_out[:, : W_out.shape[1] // 2]
    network = replace(problem.network, layers=tuple(layers), W_out=rough(W_out), b_out=rough(problem.network.b_out))
    cells, samples = network.cells, problem.dataset.samples
    h0, c0 = ([random.normal(size=(samples, getattr(cell, n))) for cell in cells] for n in ("outputs", "hidden"))
    problem = replace(problem, network=network, dataset=replace(problem.dataset, h0=h0, c0=c0))
    session = Session(problem, fixed.get("history_mb", 256), dbg.shell.control, dbg.shell.variables)
    dbg.shell._opened = session, dbg.shell.inputs
    return dbg


def cells_of(dbg):
    """Each cell's lane, and the keywords that name it."""
    lanes = dbg.shell.session.view().schedule.lanes
    return [(lane, f"layer={layer}, direction='{direction}'") for lane, (layer, direction) in enumerate(lanes)]


def all_bits(dbg):
    """The position and everything that can be read at it."""
    view = dbg.shell.session.view()
    seen = {"position": view.position, "lr": view.value("lr")}
    for lane, (layer, direction) in enumerate(view.schedule.lanes):
        cell = view.at(layer=layer, direction=direction)
        for name in tensors_of(view.engine, lane):
            if cell.has(name):
                seen[name, lane] = np.asarray(cell.tensor(name)).tobytes()
        for name in ("f_gate", "c", "h", "dc", "dh_prev"):
            if cell.computed_times(name):
                seen[name, lane, "all steps"] = cell.sequence(name).tobytes()
    return seen


def plain_run(problem):
    """Each iteration of a run without a debugger, finished."""
    engine = problem.engine()
    state = engine.initial
    for number in range(engine.length(problem.training)):
        run = engine.begin(number, state, problem.training)
        state = run.finish()
        yield run
