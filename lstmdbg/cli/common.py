"""The settings as options, and how a command ends."""

import json
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from lstmdbg.errors import LstmdbgError
from lstmdbg.settings import PATH, SETTINGS, Setting

F = TypeVar("F", bound=Callable[..., Any])

FINDING, BAD_INPUT, INTERRUPTED = 1, 2, 130


class _AsTyped(click.types.StringParamType):
    """Leaves checking to the setting, so that a flag, `open` and Python give the same message."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.name = "FILE" if setting.type is PATH else setting.type.name.split()[0].upper()

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        choices = getattr(self.setting.type, "choices", ())
        return f"[{'|'.join(choices)}]" if choices else self.name

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return self.setting.type.shell_complete(ctx, param, incomplete)


def with_settings(function: F) -> F:
    """Adds every setting as an option; one that is not given arrives as None."""
    for name, setting in reversed(SETTINGS.items()):
        alone: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if setting.type is click.BOOL else {}
        option = click.option(
            f"--{name.replace('_', '-')}", type=_AsTyped(setting), default=None, help=setting.help, **alone
        )
        function = option(function)
    return function


class Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdin, sys.stdout):  # a byte that is no text, or a σ in an ASCII locale
            if reconfigure := getattr(stream, "reconfigure", None):
                reconfigure(errors="replace")
        try:
            return super().invoke(ctx)
        except LstmdbgError as error:
            from lstmdbg.views.consoles import show_error

            show_error(error)
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


def print_json(data: Any) -> None:
    click.echo(json.dumps(_jsonable(data), indent=2, allow_nan=False))


def _jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity; they become strings."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _jsonable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
