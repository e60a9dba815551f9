"""Interactive work, saved after every command so that `--resume` can bring it back."""

import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

import platformdirs
from rich.console import RenderableType

from lstmdbg.commands.saving import Saver
from lstmdbg.commands.scenario_file import read_scenario
from lstmdbg.commands.shell import Shell
from lstmdbg.commands.writing import write_file
from lstmdbg.debugger.breakpoints import NAN_WATCH
from lstmdbg.debugger.session import Session
from lstmdbg.debugger.timeline import BEGINNING
from lstmdbg.errors import LstmdbgError
from lstmdbg.views.text import WARN, plain

_KEPT = 50
_NAME = "session.lstmdbg"


def state_folder() -> Path:
    return platformdirs.user_state_path("lstmdbg", appauthor=False)


def journal_folder() -> Path:
    return state_folder() / "journals"


class Journal:
    """Each instance, and each `open` in it, has a folder of its own: none overwrites another's work."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._session: Session | None = None
        self._first = shell.session if shell.is_open else None
        self._saver: Saver
        self._written = ""
        self._warned = False
        shell.after_command = self.record

    def record(self) -> list[RenderableType]:
        shell = self._shell
        if not shell.is_open or shell.quitting or self._is_untouched():
            return []
        try:
            if shell.session is not self._session:
                self._start()
            if not self._written:
                self._make_folder()
            text = self._saver.text(shell)
            if text != self._written:
                write_file(self._saver.path, text.encode(), overwrite=True, durable=False)
            self._written, self._warned = text, False
        except (LstmdbgError, OSError) as error:
            warned, self._warned = self._warned, True
            return [] if warned else [plain(f"--resume will not have this work ({error}); keep it with save", WARN)]
        return []

    def _is_untouched(self) -> bool:
        """A mere look at a new session must not hide the work before it from --resume."""
        shell, session = self._shell, self._shell.session
        moved = session.branch.frontier != BEGINNING or session.changes or shell.variables or shell.displays
        breakpoints = [(each.number, each.enabled) for each in session.breakpoints]
        return self._session is None and session is self._first and not moved and breakpoints == [(NAN_WATCH, True)]

    def _start(self) -> None:
        folder = journal_folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        self._session, self._saver, self._written = self._shell.session, Saver(folder / _NAME, journal_folder()), ""

    def _make_folder(self) -> None:
        self._saver.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._saver.path.with_name("cwd").write_bytes(bytes(Path.cwd()))
        for old in _journals()[_KEPT:]:
            if time.time() - old.stat().st_mtime > 30 * 24 * 3600:
                shutil.rmtree(old.parent, ignore_errors=True)


def resume(shell: Shell) -> list[RenderableType]:
    """Bring back the latest work done in this folder, or else anywhere. Returns notices."""
    journals = _journals()
    if not journals:
        raise LstmdbgError("there is no earlier session to resume")
    here = (path for path in journals if (path.parent / "cwd").read_bytes() == bytes(Path.cwd()))
    scenario = read_scenario(next(here, journals[0]))
    notices: list[RenderableType] = [plain(warning, WARN) for warning in scenario.changed_inputs()]
    for step in scenario.steps:
        try:
            shell.run_step(scenario, step)
        except LstmdbgError as error:
            if not shell.is_open:
                raise
            notices.append(plain(f"Not restored: {error}", WARN))
    return [plain(f"Resumed {scenario.path}; `source` opens the earlier sessions beside it."), *notices]


def _journals() -> list[Path]:
    """The latest first."""
    times = {}
    for path in journal_folder().glob(f"*/{_NAME}"):
        with suppress(OSError):  # another instance has just cleared it away
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)
