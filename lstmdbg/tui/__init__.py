"""The full-screen debugger."""

from collections.abc import Iterable

from rich.console import RenderableType

from lstmdbg.commands.scenario_file import Scenario
from lstmdbg.commands.shell import Shell
from lstmdbg.tui.app import DebuggerApp


def run_tui(
    shell: Shell, notices: Iterable[RenderableType] = (), scenario: Scenario | None = None, line: int | None = None
) -> None:
    """With a scenario, it plays that on a new shell; with a line too, it runs through that line and hands over."""
    app = DebuggerApp(shell, notices, scenario, line)
    try:
        app.run()
    finally:
        app.runner.close()
