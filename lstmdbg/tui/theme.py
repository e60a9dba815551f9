"""Colours. Spans name terminal colours and $variables of the theme; here they become styles."""

from string import Template

from rich.segment import Segment
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.theme import Theme
from textual.widget import Widget

BAR = "on $panel"
LIT = "bold on $lit"
KEY = "bold yellow"
ACCENT = "bold cyan"


def _theme(name: str, colours: str) -> tuple[Theme, TerminalTheme]:
    background, foreground, panel, lit, *ansi = (f"#{each}" for each in colours.split())
    theme = Theme(
        name,
        primary=ansi[3],
        foreground=foreground,
        background=background,
        surface=panel,
        panel=panel,
        dark=name == "dark",
        variables={"lit": lit},
    )
    rgb = [(int(each[1:3], 16), int(each[3:5], 16), int(each[5:], 16)) for each in (background, *ansi, foreground)]
    return theme, TerminalTheme(rgb[0], rgb[-1], rgb)


# Background, text, bars, the lit row; then red, green, yellow, blue, magenta and cyan.
DARK, DARK_ANSI = _theme("dark", "15161a d8dce6 272930 2c3f63 ff6b7f 8fd67a f2c464 74a4ff d495f5 5fd3e6")
LIGHT, LIGHT_ANSI = _theme("light", "fcfcfc 20242e e8e9ec cfe0ff c81e3c 23782d 9a6200 2456c8 8a32b4 00748a")


class Styles(dict[str, Style]):
    """Each style is resolved once for a theme, filters included, and not for every line that is painted."""

    def __init__(self, widget: Widget) -> None:
        self._widget = widget

    def __missing__(self, text: str) -> Style:
        widget = self._widget
        theme = DARK if widget.app.current_theme.dark else LIGHT
        own = Style.parse(Template(text).safe_substitute(theme.variables, panel=theme.panel))
        segments = [Segment(" ", Style(color=theme.foreground, bgcolor=theme.background) + own)]
        for each in widget.get_line_filters():
            segments = each.apply(segments, widget.background_colors[1])
        self[text] = style = segments[0].style or Style()
        return style
