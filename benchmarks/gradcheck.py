"""`gradcheck` beside `torch.autograd.gradcheck`, on the small workload's model, data and loss."""

import statistics
import time

import click
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from benchmarks.quiet import quiet_debugger
from benchmarks.workloads import WORKLOADS

WORKLOAD = WORKLOADS["small"]


def ours(command):
    dbg = quiet_debugger(**WORKLOAD.settings(iterations=1))
    return lambda: dbg.run(command).ok


def pytorch(**options):
    torch.manual_seed(0)
    x, y = (torch.from_numpy(each[: WORKLOAD.batch]) for each in WORKLOAD.data())
    lstm = nn.LSTM(WORKLOAD.inputs, WORKLOAD.hidden, batch_first=True).double()
    head = nn.Linear(WORKLOAD.hidden, 1).double()
    parameters = (*lstm.parameters(), *head.parameters())

    def loss(*_):  # gradcheck nudges the parameters in place, so the modules see it
        return nn.functional.mse_loss(head(lstm(x)[0]), y)

    return lambda: torch.autograd.gradcheck(loss, parameters, **options)


def seconds(check):
    start = time.process_time()
    assert check()
    return time.process_time() - start


@click.command()
@click.option("--rounds", default=3, type=click.IntRange(min=1))
def main(rounds):
    checks = {
        "`torch.autograd.gradcheck`: every element": pytorch(),
        "`gradcheck`: every block, by sampled elements and random directions": ours("gradcheck"),
        "`gradcheck all`: every element": ours("gradcheck all"),
        "`torch.autograd.gradcheck(fast_mode=True)`: one random direction a tensor": pytorch(fast_mode=True),
    }
    torch.set_num_threads(1)
    with threadpool_limits(1):
        times = [[seconds(check) for check in checks.values()] for _ in range(rounds)]
    medians = [statistics.median(each) for each in zip(*times, strict=True)]
    print(f"PyTorch {torch.__version__}, the small workload, one thread, median of {rounds}\n")
    print("| Check | CPU seconds | Times faster than the first |\n|---|---|---|")
    for label, median in zip(checks, medians, strict=True):
        print(f"| {label} | {median:.3g} | {medians[0] / median:.1f} |")


if __name__ == "__main__":
    main()
