"""The lines typed in earlier sessions, shared by the TUI and the REPL."""

from contextlib import suppress

from lstmdbg.commands.journal import state_folder

_RECALLED = 1000


def past_lines() -> list[str]:
    """The oldest first."""
    try:
        return (state_folder() / "history").read_text("utf-8", "replace").splitlines()[-_RECALLED:]
    except OSError:
        return []


def remember_line(line: str) -> None:
    """Appending lets two instances share the file. Where it cannot be written, the journal says so."""
    with suppress(OSError):
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with (state_folder() / "history").open("a", encoding="utf-8", errors="replace") as file:
            file.write(" ".join(line.splitlines()) + "\n")
