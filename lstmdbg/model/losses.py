"""The losses, as PyTorch computes them. Each takes (..., outputs) arrays and returns its value and its gradient."""

from collections.abc import Callable

import numpy as np

from lstmdbg.model.arrays import Array

Loss = Callable[[Array, Array], tuple[float, Array]]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def softmax(logits: Array) -> Array:
    return np.exp(log_softmax(logits))


def sse(y_pred: Array, y_true: Array) -> tuple[float, Array]:
    error = y_pred - y_true
    return np.vdot(error, error) / 2, error


def mse(y_pred: Array, y_true: Array) -> tuple[float, Array]:
    half_sum, error = sse(y_pred, y_true)
    scale = 2 / max(error.size, 1)
    return half_sum * scale, error * scale


def bce(y_pred: Array, y_true: Array) -> tuple[float, Array]:
    """On probabilities, with `BCELoss`'s floors under the logarithm and the gradient's denominator."""
    count = max(y_pred.size, 1)
    log_yes, log_no = np.maximum(np.log(y_pred), -100), np.maximum(np.log1p(-y_pred), -100)
    value = -(y_true * log_yes + (1 - y_true) * log_no).sum() / count
    return value, (y_pred - y_true) / np.maximum(y_pred * (1 - y_pred), 1e-12) / count


def ce(logits: Array, y_true: Array) -> tuple[float, Array]:
    """On logits, like `CrossEntropyLoss`."""
    log_p = log_softmax(logits)
    share = _class_shares(y_true, logits)
    return -float(np.vdot(share, log_p)), np.exp(log_p) * share.sum(axis=-1, keepdims=True) - share


def ce_of_probabilities(y_pred: Array, y_true: Array) -> tuple[float, Array]:
    share = _class_shares(y_true, y_pred)
    floored = np.maximum(y_pred, np.finfo(y_pred.dtype).tiny)
    return -float(np.vdot(share, np.log(floored))), -share / floored


def _class_shares(y_true: Array, y_pred: Array) -> Array:
    """Each class's weight in the mean. A label that is no class gives NaN, so that the run stops on it."""
    if y_true.ndim < y_pred.ndim:
        y_true = (y_true[..., None] == np.arange(y_pred.shape[-1])).astype(y_pred.dtype)
        y_true[~y_true.any(axis=-1)] = np.nan
    return y_true / max(y_pred.size // y_pred.shape[-1], 1)


LOSSES: dict[str, Loss] = {"mse": mse, "sse": sse, "bce": bce, "ce": ce}
