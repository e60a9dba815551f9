"""Installs the package outside the checkout, from a wheel and from a git URL, and uses each as a user would."""

import os
import pty
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def run(*command, folder):
    subprocess.run([str(part) for part in command], cwd=folder, check=True)


def drive_tui(program, folder):
    """Type a command into the full-screen debugger on a real terminal, and see its result."""
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100", "LINES": "30", "XDG_STATE_HOME": str(folder)}
    process = subprocess.Popen([program], stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder, env=env)
    try:
        for awaited, keys in (b"f_gate", b"print 111 * 9009\r"), (b"999999", b"quit\r"), (b"\x1b[?1049l", b""):
            screen, deadline = b"", time.monotonic() + 60
            while awaited not in screen:
                assert time.monotonic() < deadline, f"never saw {awaited!r} in {screen[-2000:]!r}"
                if select.select([ours], [], [], 0.2)[0]:
                    screen += os.read(ours, 65536)
            os.write(ours, keys)
        assert process.wait(60) == 0
    finally:
        process.kill()


def check(source, folder):
    run(sys.executable, "-m", "venv", "venv", folder=folder)
    program = folder / "venv/bin/lstmdbg"
    run(folder / "venv/bin/pip", "install", "-q", source, folder=folder)
    assert list(folder.glob("venv/lib/*/site-packages/lstmdbg/py.typed"))
    run(program, "--version", folder=folder)
    run(program, "run", "--bundled", folder=folder)
    drive_tui(program, folder)


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    run(sys.executable, "-m", "venv", "builder", folder=scratch)
    run(scratch / "builder/bin/pip", "wheel", "-q", "--no-deps", CHECKOUT, folder=scratch)
    for label, source in ("wheel", next(scratch.glob("*.whl"))), ("git", f"git+{CHECKOUT.as_uri()}"):
        (scratch / label).mkdir()
        check(source, scratch / label)
        print(f"installed from {label}: ok")
