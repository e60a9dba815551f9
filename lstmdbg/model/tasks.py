"""Bundled data, each with settings on which it learns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.limits import GENERATED_BYTES, check_bytes
from lstmdbg.model.arrays import Array

DATA_STREAM = 6

_SYMBOLS, _TO_COPY = 4, 3
_BLANK, _GO = 0, _SYMBOLS + 1


@dataclass(frozen=True)
class Task:
    name: str
    summary: str
    make: Callable[[np.random.Generator, int, int], tuple[Array, Array]]
    samples: int
    window: int
    shortest: int
    per_step: bool  # whether every step has a target
    defaults: Mapping[str, Any]
    features: tuple[str, ...] = ()
    vocabulary: tuple[str, ...] = ()

    def generate(self, steps: int, seed: int) -> tuple[Array, Array]:
        if steps < self.shortest:
            raise LstmdbgError(f"the {self.name} task needs a window of at least {self.shortest}, not {steps}")
        check_bytes(f"the {self.name} task's data", 16 * self.samples * steps, GENERATED_BYTES, "use a shorter window")
        return self.make(np.random.default_rng([seed, DATA_STREAM]), self.samples, steps)


def _sine(random: np.random.Generator, samples: int, steps: int) -> tuple[Array, Array]:
    wave = np.sin(random.uniform(0, 2 * np.pi, (samples, 1)) + 0.1 * np.arange(steps + 1))[..., None]
    return wave[:, :-1], wave[:, 1:]


def _adding(random: np.random.Generator, samples: int, steps: int) -> tuple[Array, Array]:
    x = np.zeros((samples, steps, 2))
    x[..., 0] = random.random((samples, steps))
    for start, stop in ((0, steps // 2), (steps // 2, steps)):
        x[np.arange(samples), random.integers(start, stop, samples), 1] = 1
    return x, x.prod(axis=2).sum(axis=1, keepdims=True)


def _copy(random: np.random.Generator, samples: int, steps: int) -> tuple[Array, Array]:
    x, y = np.full((2, samples, steps), _BLANK)
    x[:, :_TO_COPY] = y[:, -_TO_COPY:] = random.integers(1, _SYMBOLS + 1, (samples, _TO_COPY))
    x[:, -_TO_COPY - 1] = _GO
    return x, y


_ALL = [
    Task(
        "sine",
        "predict the next value of a sine wave",
        _sine,
        samples=500,
        window=20,
        shortest=1,
        per_step=True,
        defaults={"loss": "sse", "optimizer": "sgd", "lr": 0.001, "batch": 1, "epochs": 100, "head_scale": 0.01},
    ),
    Task(
        "adding",
        "sum the two marked values",
        _adding,
        samples=1024,
        window=20,
        shortest=2,
        per_step=False,
        defaults={"optimizer": "adam", "lr": 0.01, "epochs": 30},
        features=("value", "marker"),
    ),
    Task(
        "copy",
        f"repeat the first {_TO_COPY} symbols after the > sign",
        _copy,
        samples=1024,
        window=10,
        shortest=2 * _TO_COPY + 1,
        per_step=True,
        defaults={"optimizer": "adam", "lr": 0.01, "epochs": 30},
        vocabulary=tuple(".abcd>"),
    ),
]
TASKS = {task.name: task for task in _ALL}
