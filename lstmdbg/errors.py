"""The one exception that users see, and help in wording it."""

import difflib
from collections.abc import Iterable


class LstmdbgError(Exception):
    """Bad input of any kind. The message names the cause; the debugger is as it was."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suffix for a message about an unknown name; empty when nothing is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""
