"""The full-screen debugger."""

import gc
from collections.abc import Iterable

from rich.console import RenderableType

from lstmdbg.commands.scenario_file import Scenario
from lstmdbg.commands.shell import Shell


def run_tui(
    shell: Shell, notices: Iterable[RenderableType] = (), scenario: Scenario | None = None, line: int | None = None
) -> None:
    """With a scenario, it plays that on a new shell; with a line too, it runs through that line and hands over."""
    collecting = gc.isenabled()
    gc.disable()  # starting makes many objects and no garbage; looking for some costs a fifth of the time
    try:
        from lstmdbg.tui.app import DebuggerApp

        app = DebuggerApp(shell, notices, scenario, line)
        gc.freeze()
    finally:
        if collecting:
            gc.enable()
    try:
        app.run()
    finally:
        app.runner.close()
        gc.unfreeze()
