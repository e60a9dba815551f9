"""Clipping and the update rules, as PyTorch computes them, on the flat parameter vector."""

import numpy as np

from lstmdbg.model.arrays import Array
from lstmdbg.model.training import Moments, Training

Buffers = dict[str, Array]

ADAM_BETAS = 0.9, 0.999
RMSPROP_ALPHA = 0.99


def clip(gradient: Array, gradient_norm: float, training: Training) -> Array:
    scale = 1.0 if training.clip is None else float(np.minimum(training.clip / (gradient_norm + 1e-6), 1))
    clipped = gradient * scale
    if training.clip_value is not None:
        np.clip(clipped, -training.clip_value, training.clip_value, out=clipped)
    return clipped


def update(parameters: Array, gradient: Array, moments: Moments, training: Training) -> tuple[Array, Moments]:
    """New parameters and moments; the old ones stay as they are."""
    if moments.optimizer != training.optimizer:
        moments = Moments(training.optimizer)
    if training.weight_decay:
        gradient = gradient + training.weight_decay * parameters
    buffers, steps = dict(moments.buffers), moments.steps + 1
    moved = _DIRECTIONS[training.optimizer](gradient, buffers, steps, training) * -training.lr
    moved += parameters
    return moved, Moments(training.optimizer, steps, buffers)


def _sgd(gradient: Array, buffers: Buffers, steps: int, training: Training) -> Array:
    if not training.momentum:
        return gradient
    buffers["velocity"] = training.momentum * buffers.get("velocity", 0.0) + gradient
    return buffers["velocity"]


def _adam(gradient: Array, buffers: Buffers, steps: int, training: Training) -> Array:
    beta1, beta2 = ADAM_BETAS
    mean = _running_average(buffers, "mean", gradient, beta1)
    square = _running_average(buffers, "square", np.square(gradient), beta2)
    return mean / (np.sqrt(square) / (1 - beta2**steps) ** 0.5 + training.eps) / (1 - beta1**steps)


def _rmsprop(gradient: Array, buffers: Buffers, steps: int, training: Training) -> Array:
    square = _running_average(buffers, "square", np.square(gradient), RMSPROP_ALPHA)
    return _sgd(gradient / (np.sqrt(square) + training.eps), buffers, steps, training)


def _running_average(buffers: Buffers, name: str, value: Array, decay: float) -> Array:
    average = (1 - decay) * value
    average += decay * buffers.get(name, 0.0)
    buffers[name] = average
    return average


_DIRECTIONS = {"sgd": _sgd, "adam": _adam, "rmsprop": _rmsprop}
