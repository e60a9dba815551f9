"""Every command on shapes that nothing was tuned to, each at one size and at ten times that size."""

import asyncio
import contextlib
import io
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import click
import click.testing
import numpy as np

from lstmdbg import Debugger
from lstmdbg.cli import main as lstmdbg
from lstmdbg.commands.shell import Shell
from lstmdbg.tui.app import DebuggerApp

RANDOM = np.random.default_rng(0)
COMMANDS = [
    *("step", "next", "finish", "break f_gate.mean() < 0.01", "continue", "rs", "rc", "goto iteration=2 op=dW"),
    *("print seq(h).std()", "stats", "list", "info", "heatmap c", "hist dz_f", "plot loss", "history(abs(c).max())"),
    *("why c[0, 0]", "flow", "gradcheck", "set f_gate[0, 0] = 0.5", "pin i_gate[:, 0] = 0", "finish", "goto end"),
    *("diff", "undo", "assert never nan", "doctor", "save work --force", "export W w.npy --force"),
    *("export model.onnx --force", "goto iteration=0 op=y_pred", "export seq(h)*1.5 h.npy --force", "compare h.npy"),
    *("until op == 'dW'", "rn", "reverse-finish", "back", "tbreak loss < 0", "disable 2", "enable 2", "ignore 2 1"),
    *(
        "commands 2 where",
        "delete 2",
        "display norm(c)",
        "where",
        "undisplay",
        "let a = seq(c)",
        "branches",
        "switch 0",
    ),
    *("pin c[0] = 0", "unpin", "restart", "echo done", "help", "source work.lstmdbg"),
]


def arrays(samples, steps, inputs, last=False):
    x = RANDOM.normal(size=(samples, steps, inputs)).astype("float32")
    np.save("x.npy", x)
    np.save("y.npy", x[:, -1, :1] if last else x[..., :1])
    return {"data": "x.npy", "targets": "y.npy"}


def stack(scale):
    np.save("lengths.npy", RANDOM.integers(1, 30 * scale + 1, 48))
    model = {"hidden": 48, "layers": 3, "bidirectional": True, "optimizer": "adam", "dtype": "float32"}
    return arrays(48, 30 * scale, 12) | model | {"lengths": "lengths.npy", "batch": 12}


def table(scale):
    np.savetxt("t.csv", RANDOM.normal(size=(100_000 * scale, 5)), "%.5f", ",", header="a,b,c,d,e", comments="")
    return {"data": "t.csv", "scale": "standard", "shuffle": True}


SHAPES = {
    "3 bidirectional layers, masks, Adam; 30 and 300 steps": stack,
    "float16; 20 and 200 steps": lambda n: arrays(48, 20 * n, 12) | {"hidden": 96, "batch": 12, "dtype": "float16"},
    "1,000 and 10,000 steps": lambda n: arrays(4, 1000 * n, 3) | {"hidden": 24, "batch": 2},
    "a table of 100,000 and 1,000,000 rows": table,
    "denormal gradients; 200 and 2,000 steps": lambda n: arrays(32, 200 * n, 4, last=True) | {"dtype": "float32"},
}


def timed(action, *arguments, **keywords):
    start = time.perf_counter()
    result = action(*arguments, **keywords)
    return result, time.perf_counter() - start


def through_python(settings):
    dbg, opening = timed(Debugger, **settings)
    seconds = {"open": opening}
    for command in COMMANDS:
        seconds[command] = seconds.get(command, 0) + timed(lambda line: str(dbg.run(line)), command)[1]
    return seconds


def through_front_ends(settings):
    """Seconds for all the commands, as a scenario, piped to the REPL and given to the TUI."""
    lines = ["open " + " ".join(f"{name}={value}" for name, value in settings.items()), *COMMANDS]
    Path("all.lstmdbg").write_text("\n".join(lines))
    runner = click.testing.CliRunner()
    scenario, in_scenario = timed(runner.invoke, lstmdbg, ["run", "all.lstmdbg"])
    repl, in_repl = timed(runner.invoke, lstmdbg, ["repl"], "\n".join(lines))
    assert scenario.exit_code == repl.exit_code == 0, scenario.output + repl.output
    return {"scenario": in_scenario, "REPL": in_repl, "TUI": asyncio.run(through_tui(settings))}


async def through_tui(settings):
    start = time.perf_counter()
    app = DebuggerApp(Shell(settings))
    async with app.run_test(size=(200, 60)) as pilot:
        for command in COMMANDS:
            app.action_run(command)
            while app.runner.current:
                await asyncio.sleep(0.01)
            await pilot.pause()
    return time.perf_counter() - start


def peak_bytes(settings):
    tracemalloc.start()
    Debugger(**settings).run("continue")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@click.command()
@click.option("--each", is_flag=True, help="Print every command's time.")
def main(each):
    print("| Shape | `continue` | Peak memory | All commands: Python, scenario, REPL, TUI | Slowest | Worst growth |")
    print("|---" * 6 + "|")
    for label, make in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["XDG_STATE_HOME"] = folder
            runs = []
            with contextlib.redirect_stderr(io.StringIO()):
                for scale in 1, 10:
                    settings = make(scale) | {"iterations": 8}
                    runs.append((through_python(settings), peak_bytes(settings)))
                totals = [sum(runs[1][0].values()), *through_front_ends(settings).values()]
        (small, small_peak), (large, large_peak) = runs
        growth = {name: large[name] / small[name] for name in large if large[name] > 0.05}
        slowest, worst = max(large, key=large.get), max(growth, key=growth.get)
        cells = [label, f"{large['continue'] / small['continue']:.1f}×", f"{large_peak / small_peak:.1f}×"]
        cells += [", ".join(f"{total:.1f} s" for total in totals), f"`{slowest}` {large[slowest]:.1f} s"]
        print("|", " | ".join([*cells, f"`{worst}` {growth[worst]:.0f}×"]), "|", flush=True)
        if each:
            print("; ".join(f"{name} {small[name] * 1e3:.0f}/{large[name] * 1e3:.0f}" for name in large))


if __name__ == "__main__":
    main()
