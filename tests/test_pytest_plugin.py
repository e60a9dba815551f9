"""The plugin, in a pytest of its own."""

import subprocess
import sys

import pytest

OPEN = "open hidden=2 window=3 iterations=1\n"


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:asyncio", "-p", "no:hypothesispytest", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_file_is_a_test(tmp_path, workers):
    files = {
        "good": f"# sha256 {'0' * 64} wrong.lstmdbg\n{OPEN}assert t == 0\n",
        "wrong": f"{OPEN}echo on the way\nstep 3\nassert t == 1\n",
        "broken": "open hiden=2\n",
        "silent": OPEN,
    }
    for name, text in files.items():
        (tmp_path / f"{name}.lstmdbg").write_text(text)
    result = run_pytest(tmp_path, "-n", workers, "-rs", "-m", "lstmdbg", "--strict-markers")
    assert result.returncode == 1
    for expected in (
        "2 failed, 1 passed, 1 skipped, 1 warning",
        "wrong.lstmdbg:4: assertion failed: t == 1",
        "lstmdbg replay wrong.lstmdbg --line 4",
        "on the way",
        "broken.lstmdbg:1: unknown setting 'hiden'",
        "silent.lstmdbg:1: it ran, but asserts nothing",
        "wrong.lstmdbg has changed",
    ):
        assert expected in result.stdout
    assert "pytest_plugin.py" not in result.stdout


def test_nothing_heavy_loads_until_a_scenario_runs(tmp_path):
    (tmp_path / "unselected.lstmdbg").write_text(OPEN)
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert 'lstmdbg.pytest_plugin' in sys.modules\n"
        "    assert not {'numpy', 'rich', 'click', 'textual'} & set(sys.modules)\n"
    )
    assert "1 passed, 1 deselected" in run_pytest(tmp_path, "-m", "not lstmdbg").stdout
