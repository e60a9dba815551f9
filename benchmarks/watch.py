"""What `watch` adds to a PyTorch training step: the same loop with and without it, interleaved."""

import os
import statistics
import time
from contextlib import nullcontext

import click
import torch
from threadpoolctl import threadpool_limits
from torch import nn

import lstmdbg
from benchmarks.workloads import LR, WORKLOADS

STEPS_PER_ROUND = 20
CONDITION = "f_gate.mean() < 0.1"
WATCHES = {
    "NaN": {},
    f"NaN, and `{CONDITION}` every {STEPS_PER_ROUND} steps": {"when": CONDITION, "every": STEPS_PER_ROUND},
    "NaN, and the same in every step": {"when": CONDITION},
}


def timer(workload):
    """A function from the options of `watch`, or None for no watch, to the seconds that a step takes."""
    torch.manual_seed(0)
    x, y = (torch.from_numpy(each[: workload.batch]) for each in workload.data())
    lstm, head = nn.LSTM(workload.inputs, workload.hidden, batch_first=True), nn.Linear(workload.hidden, 1)
    model = nn.ModuleList([lstm, head]).to(x.dtype)
    optimizer = torch.optim.SGD(model.parameters(), LR)

    def seconds(options):
        with nullcontext() if options is None else lstmdbg.watch(model, interactive=False, stop=True, **options):
            start = time.perf_counter()
            for _ in range(STEPS_PER_ROUND):
                optimizer.zero_grad()
                nn.functional.mse_loss(head(lstm(x)[0]), y).backward()
                optimizer.step()
            return (time.perf_counter() - start) / STEPS_PER_ROUND

    return seconds


def measure(seconds, options, rounds):
    """Each round is plain, watched, watched, plain, so that drift cancels; the first only warms up."""
    times = [[seconds(each) for each in (None, options, options, None)] for _ in range(rounds + 1)][1:]
    plain = statistics.median(first + last for first, _, _, last in times) / 2
    ratios = [(one + other) / (first + last) for first, one, other, last in times]
    return plain, statistics.quantiles(ratios, n=4)


@click.command()
@click.option("--rounds", default=9, type=click.IntRange(min=2))
@click.option("--threads", multiple=True, type=int, default=(1, os.cpu_count()))
@click.argument("name", default="medium", type=click.Choice(list(WORKLOADS)))
def main(rounds, threads, name):
    print(f"PyTorch {torch.__version__}, the {name} workload\n")
    print("| Watching for | Threads | Plain step, ms | Watched ÷ plain: median (quartiles) |\n|---|---|---|---|")
    seconds = timer(WORKLOADS[name])
    for count in threads:
        torch.set_num_threads(count)
        with threadpool_limits(count):
            for label, options in WATCHES.items():
                plain, (low, median, high) = measure(seconds, options, rounds)
                print(f"| {label} | {count} | {plain * 1e3:.3g} | {median:.3f} ({low:.3f} to {high:.3f}) |", flush=True)


if __name__ == "__main__":
    main()
