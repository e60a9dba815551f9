"""The expression language: a checked part of Python, interpreted without `eval`."""
