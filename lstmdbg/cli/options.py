"""The settings as options."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from lstmdbg.settings import PATH, SETTINGS, Setting

F = TypeVar("F", bound=Callable[..., Any])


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
