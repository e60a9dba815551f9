"""A model and a loop for `watch` to follow."""

import random

import numpy as np
import pytest
import torch
from torch import nn


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Attender(nn.Module):
    """Convolution, LSTM and attention."""

    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv1d(2, 4, 3, padding=1)
        self.rnn = nn.LSTM(4, 8, batch_first=True, bidirectional=True, **options)
        self.score, self.out, self.temperature = nn.Linear(16, 1), nn.Linear(16, 1), 1.0

    def forward(self, x):
        h, _ = self.rnn(self.conv(x).transpose(1, 2))
        return self.out(((self.score(h) / self.temperature).softmax(1) * h).sum(1))[:, 0]


def train(model, steps, faults=None):
    """A fault is a function of the model and the batch, by the step before which it strikes."""
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for step in range(steps):
        x = torch.randn(4, 2, 9, dtype=model.out.weight.dtype) * random.uniform(1, 2) + np.random.uniform()
        batch = {"x": x, "y": x.mean((1, 2))}
        if faults and step in faults:
            faults[step](model, batch)
        optimizer.zero_grad()
        loss = (model(batch["x"]) - batch["y"]).square().sqrt().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss)
    return losses
