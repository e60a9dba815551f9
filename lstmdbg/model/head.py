"""The output layer and the loss, with their gradients. Arrays here are batch-first, as users see them."""

import numpy as np

from lstmdbg.model.activations import ACTIVATIONS
from lstmdbg.model.arrays import Array, sum_of_outer_products, widened
from lstmdbg.model.losses import LOSSES, Loss, ce, ce_of_probabilities, softmax
from lstmdbg.model.network import Network
from lstmdbg.model.parameters import Parameters


class Head:
    """One iteration's `y_pred`, `loss` and `dy_pred`: (batch, time, outputs), or (batch, outputs) for one read-out."""

    y_pred: Array
    loss: Array
    dy_pred: Array

    def __init__(self, network: Network, mask: Array | None) -> None:
        self.activation = network.head
        self.all_steps = network.readout == "all"
        self.mask = mask if self.all_steps else None
        self.edited: dict[str, Array] = {}
        self._dlogits: Array | None = None

    def predict(self, output: Array, parameters: Parameters) -> None:
        """From the top layer's (time, units, batch) output, of which a single read-out takes the last step."""
        self._steps = len(output)
        self._read = output if self.all_steps else output[-1:]
        logits = self._read
        if (W_out := parameters.get("W_out")) is not None:
            logits = (widened(W_out) @ widened(logits)).astype(output.dtype, copy=False)
        self.logits = self._batch_first(logits)
        if (b_out := parameters.get("b_out")) is not None:
            self.logits += b_out
        if self.activation == "softmax":
            self.y_pred = softmax(self.logits)
        elif self.activation in ("none", "linear"):
            self.y_pred = self.logits.copy("K")
        else:
            self.y_pred = ACTIVATIONS[self.activation](self.logits)

    def score(self, name: str, y_true: Array) -> None:
        after_softmax = name == "ce" and self.activation == "softmax"
        loss, self.dy_pred = self._over_real_steps(
            ce_of_probabilities if after_softmax else LOSSES[name], self.y_pred, y_true
        )
        if after_softmax and not self.edited:  # from the logits, both stay right when a probability rounds to 0
            loss, self._dlogits = self._over_real_steps(ce, self.logits, y_true)
        self.loss = np.array(loss, self.y_pred.dtype)

    def take_gradient(self, dy: Array) -> None:
        """In place of a loss, the linear function of y_pred whose gradient is `dy`."""
        self.dy_pred = dy.astype(self.y_pred.dtype)
        self.loss = np.array(np.vdot(widened(self.y_pred), widened(self.dy_pred)))

    def finish_gradient(self) -> None:
        if "loss" in self.edited:
            self.dy_pred[...] = 0

    def backward(self, parameters: Parameters, gradients: Parameters) -> Array:
        """Write the head's own gradients, and return the one on the top layer's output."""
        dlogits = self.logit_gradient()
        doutput = np.ascontiguousarray(dlogits.transpose(1, 2, 0) if self.all_steps else dlogits.T[None])
        if (W_out := parameters.get("W_out")) is not None:
            sum_of_outer_products(doutput, self._read, gradients["W_out", 0])
            if (db_out := gradients.get("b_out")) is not None:
                db_out[...] = np.add.reduce(widened(doutput), (0, 2))
            # With one output the product is an outer one, for which matmul has no quick path.
            doutput = W_out.T * doutput if len(W_out) == 1 else widened(W_out.T) @ widened(doutput)
        if len(doutput) == self._steps:
            return doutput
        whole = np.zeros((self._steps, *doutput.shape[1:]), doutput.dtype)
        whole[-1:] = doutput
        return whole

    def logit_gradient(self) -> Array:
        if self._dlogits is not None and not self.edited:
            return self._dlogits
        dy = np.where(self.edited["y_pred"], 0, self.dy_pred) if "y_pred" in self.edited else self.dy_pred
        if self.activation == "softmax":
            p = softmax(self.logits)
            return p * (dy - (dy * p).sum(axis=-1, keepdims=True))
        if self.activation in ("none", "linear"):
            return dy
        slope = np.empty_like(dy)
        ACTIVATIONS[self.activation].slope(self.logits, self.y_pred, slope)
        return dy * slope

    def _batch_first(self, array: Array) -> Array:
        return array.transpose(2, 0, 1) if self.all_steps else array[0].T

    def _over_real_steps(self, loss: Loss, y_pred: Array, y_true: Array) -> tuple[float, Array]:
        if self.mask is None:
            value, gradient = loss(widened(y_pred), y_true)
            return value, gradient.astype(y_pred.dtype, copy=False)
        gradient = np.zeros_like(y_pred)
        value, gradient[self.mask] = loss(widened(y_pred[self.mask]), y_true[self.mask])
        return value, gradient
