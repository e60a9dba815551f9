"""The exceptions that users see."""


class LstmdbgError(Exception):
    """Bad input of any kind. The message names the cause; the debugger is as it was."""

    def reworded(self, message: str) -> "LstmdbgError":
        """A failed assertion stays one, whatever context is added to it."""
        return AssertionFailed(message) if isinstance(self, AssertionFailed) else LstmdbgError(message)


class AssertionFailed(LstmdbgError, AssertionError):
    pass
