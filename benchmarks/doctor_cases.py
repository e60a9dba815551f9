"""Set-ups for `doctor`, with one planted fault or none. Each family draws its sizes and its data from a seed."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quiet import quiet_debugger
from lstmdbg.model.arrays import Array

Given = dict[str, Any]


class Draw:
    """Random sizes, and sound set-ups to plant faults in."""

    def __init__(self, family: str, seed: int, folder: Path) -> None:
        self.random = np.random.default_rng([seed, zlib.crc32(family.encode())])
        self.path = folder / f"{family}-{seed}.csv"
        self.hidden, self.steps = self.between(8, 24), self.between(8, 16)
        self.samples, self.features = self.between(150, 400), self.between(2, 5)
        self.model = {"hidden": self.hidden, "seed": seed, "batch": self.pick(8, 16, 32)}
        self.usual = {**self.model, "optimizer": "adam", "lr": self.pick(0.005, 0.01), "iterations": 200}

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def pick(self, *choices: Any) -> Any:
        return choices[self.between(0, len(choices) - 1)]

    def noise(self, steps: int = 0) -> Array:
        return self.random.standard_normal((self.samples, steps or self.steps, self.features))

    def regression(self, steps: int = 0, per_step: bool | None = None) -> Given:
        """The target is a fading sum of the inputs."""
        x = self.noise(steps)
        y = x @ self.random.uniform(0.5, 1, (self.features, 1))
        for t in range(1, x.shape[1]):
            y[:, t] += 0.7 * y[:, t - 1]
        y /= y.std()
        per_step = self.pick(True, False) if per_step is None else per_step
        return {**self.usual, "data": x, "targets": y if per_step else y[:, -1]}

    def classes(self, count: int = 2) -> Given:
        given = self.regression(per_step=False)
        y = given["targets"][:, 0]
        return {**given, "targets": np.searchsorted(np.quantile(y, np.arange(1, count) / count), y)}

    def waves(self) -> Array:
        rows = np.arange(self.samples + self.steps)[:, None]
        wave = np.sin(rows * self.random.uniform(0.3, 0.8, self.features) + self.random.uniform(0, 6, self.features))
        return wave + 0.05 * self.random.standard_normal(wave.shape)

    def table(self, values: Array) -> Given:
        header = ",".join(f"v{column}" for column in range(values.shape[1]))
        np.savetxt(self.path, values, delimiter=",", header=header, comments="", fmt="%.6f")
        return {**self.usual, "data": str(self.path), "window": self.steps}

    def padded(self, tokens: bool = False) -> tuple[Given, Array]:
        """The label is in each sample's last real step."""
        steps = self.between(25, 40)
        lengths = self.random.integers(3, steps + 1, self.samples)
        x = self.random.integers(1, 12, (self.samples, steps)) if tokens else self.noise(steps)
        last = x[np.arange(self.samples), lengths - 1]
        x[np.arange(steps) >= lengths[:, None]] = 0
        y = last % 2 if tokens else (last[:, 0] > 0).astype(int)
        return {**self.usual, "data": x, "targets": y, "iterations": 100}, lengths

    def recall(self, steps: int) -> Given:
        """The label is the first step, and faint noise follows it."""
        y = self.random.integers(0, 2, 1000)
        x = 0.3 * self.random.standard_normal((len(y), steps, 1))
        x[:, 0, 0] = 2 * y - 1
        return {**self.usual, "data": x, "targets": y, "batch": 16, "iterations": 100}

    def weights(self, on_x: float = 1, on_h: float = 1, biases: tuple[float, ...] = (0, 0, 0, 0)) -> Given:
        """With PyTorch's names and gate order, i, f, g, o; the scales are multiples of a usual one."""
        hidden, scale = self.hidden, self.hidden**-0.5
        return {
            "lstm.weight_ih_l0": self.random.normal(0, scale * on_x, (4 * hidden, self.features)),
            "lstm.weight_hh_l0": self.random.normal(0, scale * on_h, (4 * hidden, hidden)),
            "lstm.bias_ih_l0": np.repeat(np.array(biases, float), hidden),
            "lstm.bias_hh_l0": np.zeros(4 * hidden),
            "fc.weight": self.random.normal(0, scale, (1, hidden)),
            "fc.bias": np.zeros(1),
        }


def _with(given: Given, name: str, change: Callable[[Array], Array], **more: Any) -> Given:
    return {**given, name: change(given[name]), **more}


def _holed(draw: Draw, values: Array, value: float) -> Array:
    values.flat[draw.between(0, values.size - 1)] = value
    return values


def _column(values: Array, change: Callable[[Array], Any]) -> Array:
    values[..., -1] = change(values[..., -1])
    return values


def _stream(draw: Draw) -> Given:
    return {**draw.table(draw.waves()), "stateful": True, "batch": 1, "stride": draw.steps}


def _chaotic(draw: Draw) -> Given:
    """Open gates around a candidate whose recurrence has a large gain."""
    draw.hidden = draw.between(32, 48)
    weights = draw.weights(0.3, 0.3, (2, -1, 0, 2))
    weights["lstm.weight_hh_l0"][2 * draw.hidden : 3 * draw.hidden] *= draw.between(25, 35)
    given = draw.regression(draw.between(60, 80), per_step=False)
    return {
        **given,
        "hidden": draw.hidden,
        "weights": weights,
        "optimizer": "sgd",
        "lr": 0.01,
        "iterations": 20,
        "batch": 8,
    }


def _outlier(draw: Draw) -> Given:
    given = draw.regression(per_step=False)
    given["targets"][draw.between(130, draw.samples - 1)] = draw.pick(1e5, -1e6)
    return {**given, "optimizer": "sgd", "lr": 0.03}


def _dead_relu(draw: Draw) -> Given:
    weights = draw.weights() | {"fc.bias": np.array([-draw.between(4, 9)], float)}
    return _with(draw.regression(), "targets", np.abs, weights=weights, head="relu")


def _bad_labels(draw: Draw) -> Given:
    weights = draw.weights() | {"fc.weight": draw.random.normal(0, 0.2, (3, draw.hidden)), "fc.bias": np.zeros(3)}
    return _with(draw.classes(3), "targets", lambda y: y + 1, weights=weights)


def _pure_noise(draw: Draw) -> Given:
    draw.samples *= 8
    return _with(draw.regression(), "targets", draw.random.permutation)


def _trained(draw: Draw) -> Given:
    """Trained on the parity of bits until its gates are saturated."""
    x = draw.random.integers(0, 2, (draw.samples, draw.steps, 1)).astype(float)
    given = {**draw.usual, "data": 2 * x - 1, "targets": x.cumsum(axis=1) % 2, "loss": "bce"}
    debugger = quiet_debugger(**{**given, "lr": 0.05, "iterations": 500})
    debugger.run("continue")
    names = [f"{kind}_{part}" for kind in "Wb" for part in ("f", "i", "g", "o", "out")]
    return {**given, "weights": {name: debugger.eval(name) for name in names}, "lr": 0.001, "iterations": 50}


def _masked(draw: Draw, tokens: bool) -> Given:
    given, lengths = draw.padded(tokens)
    return given | ({"mask_value": 0, "embedding": 6} if tokens else {"lengths": lengths})


def _read_at_padding(draw: Draw) -> Given:
    return {**_masked(draw, False), "readout": "last"}


def _forward_only(draw: Draw, **weights: Any) -> Given:
    return {"weights": draw.weights(**weights), "data": draw.noise(draw.between(150, 300))[:20]}


def _long_relu(draw: Draw) -> Given:
    given = draw.regression(draw.between(80, 120))
    return {
        **given,
        "activation": "relu",
        "forget_bias": 3,
        "init": "he",
        "clip": 1,
        "dtype": "float32",
        "iterations": 30,
    }


Family = Callable[[Draw], Given]

FAULTY: dict[str, dict[str, Family]] = {
    "nonfinite-input": {
        "nan-in-array": lambda d: _with(d.regression(), "data", lambda x: _holed(d, x, np.nan), shuffle=True),
        "inf-in-targets": lambda d: _with(d.regression(), "targets", lambda y: _holed(d, y, np.inf)),
        "gap-in-table": lambda d: d.table(_holed(d, d.waves(), np.nan)),
    },
    "unscaled-input": {
        "large-feature": lambda d: _with(
            d.regression(), "data", lambda x: _column(x, lambda c: c * d.between(100, 999))
        ),
        "large-table": lambda d: d.table(d.waves() * d.between(20, 200) + d.between(100, 500)),
        "tiny-features": lambda d: _with(d.regression(), "data", lambda x: x * 1e-5),
    },
    "constant-column": {
        "constant": lambda d: d.table(_column(d.waves(), lambda _: d.pick(0, 1, 3))) | {"target": "v0"},
        "standardised-constant": lambda d: _with(d.regression(), "data", lambda x: _column(x, lambda _: np.nan)),
    },
    "unbounded-activation": {
        "relu-long": _long_relu,
        "relu-large-weights": lambda d: (
            d.regression(40) | {"activation": d.pick("relu", "swish"), "init": "normal", "iterations": 30}
        ),
    },
    "exploding-gradient": {"chaotic": _chaotic, "outlier": _outlier},
    "vanishing-gradient": {
        "recall": lambda d: d.recall(d.between(60, 90)),
        "long-adding": lambda d: {**d.model, "task": "adding", "window": d.between(80, 120), "iterations": 80},
    },
    "forget-collapse": {
        "negative-bias": lambda d: d.regression() | {"forget_bias": -d.between(3, 8)},
        "collapsed-weights": lambda d: _forward_only(d, biases=(0, -d.between(4, 8), 0, 0)),
    },
    "saturated-init": {
        "unit-normal": lambda d: d.regression() | {"init": "normal", "hidden": d.between(32, 64), "iterations": 80},
        "large-weights": lambda d: d.regression() | {"weights": d.weights(*[d.between(15, 30)] * 2), "lr": 0.001},
    },
    "cell-drift": {
        "open-stream": lambda d: _stream(d) | {"forget_bias": d.between(8, 12), "lr": 0.001},
        "integrator": lambda d: _forward_only(d, biases=(1, d.between(8, 12), 1, 0)),
    },
    "learning-rate-high": {
        "sgd-high": lambda d: d.regression() | {"optimizer": "sgd", "lr": d.pick(3, 10, 50)},
        "adam-high": lambda d: d.pick(d.regression, d.classes)() | {"lr": d.pick(1, 2, 5)},
        "sine-high": lambda d: {"task": "sine", "hidden": d.hidden, "lr": d.pick(0.3, 1), "iterations": 300},
    },
    "learning-rate-low": {
        "sgd-low": lambda d: d.regression() | {"optimizer": "sgd", "lr": d.pick(1e-4, 1e-5, 1e-7)},
        "adam-low": lambda d: d.table(d.waves()) | {"lr": d.pick(1e-5, 1e-6, 1e-8)},
    },
    "dead-output": {
        "dead-relu": _dead_relu,
        "zero-weights": lambda d: d.regression() | {"weights": {name: 0 * w for name, w in d.weights().items()}},
    },
    "head-loss-mismatch": {
        "softmax-of-one": lambda d: _with(d.classes(), "targets", lambda y: y[:, None] * 1.0, head="softmax"),
        "labels-from-one": _bad_labels,
        "signed-labels": lambda d: _with(d.classes(), "targets", lambda y: 2.0 * y - 1, loss="bce"),
    },
    "target-unreachable": {
        "bounded-head": lambda d: d.regression() | {"head": d.pick("sigmoid", "relu"), "loss": "mse"},
        "large-targets": lambda d: _with(d.regression(), "targets", lambda y: 100 * y + d.between(300, 5000)),
    },
    "padding-unmasked": {
        "padded-floats": lambda d: d.padded()[0],
        "padded-tokens": lambda d: d.padded(tokens=True)[0],
        "read-at-padding": _read_at_padding,
    },
    "readout-mismatch": {
        "bidirectional-last": lambda d: d.classes() | {"bidirectional": True, "readout": "last", "iterations": 100},
        "reverse-last": lambda d: d.regression(per_step=False) | {"reverse": True, "readout": "last"},
    },
    "no-better-than-baseline": {
        "random-walk": lambda d: (
            d.table(d.random.standard_normal((4 * d.samples, 1)).cumsum(0)) | {"scale": "standard"}
        ),
        "shuffled-targets": _pure_noise,
    },
    "precision": {
        "half-adam": lambda d: (
            d.regression() | {"dtype": "float16", "optimizer": d.pick("adam", "rmsprop"), "iterations": 30}
        ),
        "half-overflow": lambda d: (
            d.regression(40, True)
            | {
                "dtype": "float16",
                "optimizer": "sgd",
                "lr": 1e-6,
                "loss": "sse",
                "batch": 128,
                "iterations": 10,
                "targets": d.random.normal(6, 1, (d.samples, 40, 1)),
            }
        ),
    },
}

HEALTHY: dict[str, Family] = {
    "regression": lambda d: d.regression(),
    "sgd": lambda d: d.regression() | {"optimizer": "sgd", "lr": d.pick(0.03, 0.1), "momentum": d.pick(0, 0.5)},
    "rmsprop": lambda d: d.regression() | {"optimizer": "rmsprop", "lr": 0.003, "init": d.pick("he", "orthogonal")},
    "classes": lambda d: d.classes(d.between(2, 5)) | {"head": d.pick("linear", "softmax"), "init": "torch"},
    "binary": lambda d: d.classes() | {"loss": "bce", "clip": 1, "forget_bias": d.pick(1, 2)},
    "stacked": lambda d: d.classes() | {"layers": 2, "bidirectional": True, "dropout": 0.2, "iterations": 60},
    "variants": lambda d: d.regression() | {"peepholes": True, "projection": 4, "dtype": "float32"},
    "noisy": lambda d: _with(d.regression(), "targets", lambda y: y + d.random.standard_normal(y.shape)),
    "relu": lambda d: d.regression() | {"activation": d.pick("relu", "swish"), "clip": 1},
    "half": lambda d: d.regression() | {"dtype": "float16", "eps": 1e-3, "iterations": 60},
    "lengths": lambda d: _masked(d, False),
    "tokens": lambda d: _masked(d, True),
    "table": lambda d: d.table(100 * d.waves() + 500) | {"scale": d.pick("standard", "minmax")},
    "stream": _stream,
    "long": lambda d: d.regression(d.between(60, 120)) | {"iterations": 60},
    "trained": _trained,
    "forward-only": _forward_only,
    "short-recall": lambda d: d.recall(d.between(6, 10)) | {"forget_bias": 1},
}

TASKS: list[Given] = [{}, {"task": "adding"}, {"task": "copy"}]
