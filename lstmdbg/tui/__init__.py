"""The full-screen debugger."""

from collections.abc import Iterable

from rich.console import RenderableType

from lstmdbg.commands.shell import Shell
from lstmdbg.tui.app import DebuggerApp


def run_tui(shell: Shell, notices: Iterable[RenderableType] = ()) -> None:
    DebuggerApp(shell, notices).run()
