"""The screen as an SVG file that needs nothing from the network."""

import re
from itertools import count
from pathlib import Path

from textual.app import App

from lstmdbg.commands.writing import write_file


def as_svg(app: App[None]) -> str:
    svg = re.sub(
        r"@font-face\s*\{[^}]*\}\s*|<!-- Generated.*?-->", "", app.export_screenshot(title="lstmdbg", simplify=True)
    )
    return svg.replace("font-family: Fira Code,", "font-family: Fira Code, DejaVu Sans Mono, Menlo, Consolas,")


def save_screenshot(app: App[None]) -> Path:
    path = next(path for number in count(1) if not (path := Path(f"lstmdbg-{number}.svg")).exists())
    write_file(path, as_svg(app).encode(), overwrite=False)
    return path
