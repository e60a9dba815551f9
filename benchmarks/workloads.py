"""The four shapes on which speed is measured: one layer, a linear head on every step, mse, SGD."""

from typing import Any, NamedTuple

import numpy as np

LR = 0.001
BATCHES = 4


class Workload(NamedTuple):
    inputs: int
    hidden: int
    steps: int
    batch: int
    dtype: str

    def data(self) -> tuple[Any, Any]:
        x = np.random.default_rng(0).normal(size=(BATCHES * self.batch, self.steps, self.inputs))
        return x.astype(self.dtype), np.tanh(x[..., :1]).astype(self.dtype)

    def settings(self, iterations: int) -> dict[str, Any]:
        x, y = self.data()
        model = {"hidden": self.hidden, "dtype": self.dtype}
        return {"data": x, "targets": y, **model, "batch": self.batch, "lr": LR, "iterations": iterations}


WORKLOADS = {
    "small": Workload(1, 32, 20, 1, "float64"),
    "medium": Workload(32, 128, 100, 32, "float32"),
    "large": Workload(128, 512, 200, 32, "float32"),
    "long": Workload(8, 64, 2000, 1, "float32"),
}
