"""The debugger from Python."""

from collections.abc import Mapping
from typing import Any, Self

from lstmdbg.commands.comparing import compared
from lstmdbg.commands.result import Result
from lstmdbg.commands.shell import Shell
from lstmdbg.views.consoles import show_notices
from lstmdbg.views.summaries import notes


class Debugger:
    """Takes the settings as keywords. Files may be paths, arrays, or dicts of arrays.

    What it assumed about your weights or data, or left out, goes to stderr.
    """

    def __init__(self, **settings: Any) -> None:
        self.shell = Shell(settings)
        if settings.get("weights") is not None or settings.get("data") is not None:
            show_notices([notes(self.shell.session.problem)])

    @classmethod
    def _without_notes(cls, settings: Mapping[str, Any]) -> Self:
        debugger = cls.__new__(cls)
        debugger.shell = Shell(settings)
        return debugger

    def run(self, command: str) -> Result:
        """Run any command. The result prints as it does in the REPL, and has the command's data as attributes.

        Ctrl-C leaves the cursor at a valid position, then raises KeyboardInterrupt as usual.
        """
        with self.shell.stopping_on_ctrl_c():
            result = self.shell.execute(command)
        show_notices(result.notices)
        if result.interrupted:
            raise KeyboardInterrupt
        return result

    def eval(self, expression: str) -> Any:
        """The value of any expression; an array comes back as a copy."""
        return self.shell.eval(expression)

    def compare(self, arrays: Any) -> Result:
        """Check your own tensors, a dict by name or an .npz, against the first iteration, as the command does.

        In a test: `result = dbg.compare({"h": h}); assert result.match, result`.
        """
        self.shell.control.reset()
        return compared(self.shell, arrays)

    def repl(self) -> None:
        """Carry on in the REPL; returns when you quit it."""
        from lstmdbg.repl import run_repl

        run_repl(self.shell)

    def tui(self) -> None:
        """Carry on in the Textual debugger; returns when you quit it."""
        from lstmdbg.tui import run_tui

        run_tui(self.shell)
