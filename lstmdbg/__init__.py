"""A time-travel debugger for LSTMs."""

from lstmdbg.errors import LstmdbgError

__all__ = ["LstmdbgError"]
