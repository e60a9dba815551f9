"""What going back costs, in time and in memory. Each run has a process of its own, for its peak memory."""

import multiprocessing
import resource
import sys
import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.quiet import quiet_debugger
from benchmarks.workloads import WORKLOADS


def timed(dbg, command):
    start = time.perf_counter()
    dbg.run(command)
    return time.perf_counter() - start


def seeks(iterations, history_mb):
    dbg = quiet_debugger(
        **WORKLOADS["small"].settings(iterations), optimizer="adam", shuffle=True, history_mb=history_mb
    )
    run = timed(dbg, "continue")
    plot = timed(dbg, "plot loss")
    costs = [timed(dbg, f"goto iteration={n} op=loss") for n in np.random.default_rng(0).integers(0, iterations, 200)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    cells = [f"{iterations:,}", history_mb, f"{run:.1f} s", f"{np.median(costs) * 1e3:.1f} ms"]
    cells += [f"{max(costs) * 1e3:.0f} ms ({max(costs) / run:.2%})", f"{plot * 1e3:.0f} ms"]
    return [*cells, f"{dbg.shell.session.history_bytes / 2**20:.0f} MiB", f"{peak:.0f} MiB"]


def going_back(iterations):
    dbg = quiet_debugger(**WORKLOADS["large"].settings(iterations))
    one = timed(dbg, "continue") / iterations
    costs = [timed(dbg, "goto iteration=iteration - 1 op=update") / one for _ in range(40)]
    return f"first {costs[0]:.1f}, mean of 40 in a row {np.mean(costs):.1f}, worst {max(costs):.1f}"


def alone(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1, threadpool_limits, (1,)) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    print("| Iterations | `history_mb` | Run | Median seek | Worst seek | `plot loss` | History | Peak memory |")
    print("|---" * 8 + "|")
    for case in (5000, 256), (50_000, 256), (50_000, 32):
        print("|", " | ".join(map(str, alone(seeks, *case))), "|")
    print("\nLarge, after 120 iterations; one iteration back, in iterations' time:", alone(going_back, 120))
