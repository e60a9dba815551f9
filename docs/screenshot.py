"""Makes the README's picture: python docs/screenshot.py"""

import asyncio
import os
import tempfile
from pathlib import Path

from lstmdbg.commands.shell import Shell
from lstmdbg.tui.app import DebuggerApp
from lstmdbg.tui.screenshot import as_svg

SIZE = 180, 50
COMMANDS = (
    "goto iteration=1500",
    "goto iteration=500",
    "set lr = 0.01",
    "goto iteration=1199 op=update",
    "break t == 4 and norm(dc) > 0",
    "continue",
    "step 2",
)


async def picture() -> str:
    app = DebuggerApp(Shell({"hidden": 28, "iterations": 2000}))
    async with app.run_test(size=SIZE) as pilot:
        for line in COMMANDS:
            app.action_run(line)
            while app.runner.current:
                await asyncio.sleep(0.01)
        app.action_look_at("c")
        await pilot.pause()
        return as_svg(app)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state  # keeps this out of the journal that --resume reads
        Path(__file__).with_suffix(".svg").write_text(asyncio.run(picture()), "utf-8")
