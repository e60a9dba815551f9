"""The commands that all front ends share. Importing a module here registers its commands."""

from lstmdbg.commands import asserting, change, charts, comparing, doctor, explain, files, look, move, script, stop  # noqa: F401
