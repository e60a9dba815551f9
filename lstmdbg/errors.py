"""The one exception that users see."""


class LstmdbgError(Exception):
    """Bad input of any kind. The message names the cause; the debugger is as it was."""
