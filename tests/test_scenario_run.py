"""`lstmdbg run` and `lstmdbg scenarios`."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from lstmdbg.cli import main
from lstmdbg.scenario.reports import as_junit
from lstmdbg.scenario.runner import Outcome

OPEN = "open hidden=2 window=3 iterations=2\n"
FILES = {
    "good": "# A title\n#\n# Some narration.\n" + OPEN + "step 3\necho hello [bold]\nassert t == 0\n",
    "wrong": OPEN + "step 3\n\nassert f_gate.mean() > 2\necho not reached\n",
    "broken": OPEN + "print f_gat\n",
    "silent": OPEN + "step\n",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        write(f"{name}.lstmdbg", text)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8")
    return name


def cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def run(*names, options=()):
    return cli("run", *(f"{name}.lstmdbg" for name in names), *options)


def outcomes(*arguments):
    return json.loads(cli("run", "--json", *arguments).stdout)["scenarios"]


@pytest.mark.parametrize(
    ("names", "status"),
    [(["good"], 0), (["silent"], 0), (["wrong", "good"], 1), (["broken", "wrong"], 2), (["absent", "good"], 2)],
)
def test_the_worst_outcome_is_the_exit_status_and_the_rest_still_run(names, status):
    result = run(*names)
    assert result.exit_code == status
    assert all(f"{name}.lstmdbg" in result.stdout for name in names)


def test_a_failure_gives_line_position_operands_and_the_way_there():
    shown = run("wrong").stdout
    assert "wrong.lstmdbg:4: assertion failed: f_gate.mean() > 2" in shown
    assert "iteration 0, forward, t=0, op f_gate\n  f_gate.mean() = 0." in shown
    assert "lstmdbg replay wrong.lstmdbg --line 4" in shown
    assert "not reached" not in shown


def test_the_replay_command_is_quoted_and_only_given_when_something_is_open():
    [spaced, unopened] = outcomes(write("a b.lstmdbg", FILES["wrong"]), write("early.lstmdbg", "step\n"))
    assert spaced["replay"] == "lstmdbg replay 'a b.lstmdbg' --line 4"
    assert (unopened["status"], unopened["line"], unopened["replay"]) == ("error", 1, "")


def test_bad_input_goes_to_stderr():
    assert "broken.lstmdbg:2: unknown name 'f_gat'; did you mean f_gate?" in run("broken").stderr


def test_one_scenario_shows_its_transcript_and_many_are_terse():
    for part in ("# Some narration.", "> step 3", "hello [bold]", "ok t == 0"):
        assert part in run("good").stdout
        assert part in run("good", "silent", options=["-v"]).stdout
        assert part not in run("good", options=["-q"]).stdout
    assert len(run("good", "silent").stdout.splitlines()) == 3


def test_asserting_nothing_is_no_pass():
    shown = run("silent", "good").stdout
    assert "asserts nothing" in shown
    assert shown.endswith("1 passed, 1 asserted nothing\n")


def test_scenarios_share_nothing():
    write("first.lstmdbg", OPEN + "let kept = 1\nassert kept == 1\nquit\nassert False\n")
    write("second.lstmdbg", OPEN + "assert kept == 1\n")
    assert [each["status"] for each in outcomes("first.lstmdbg", "second.lstmdbg")] == ["passed", "error"]


def test_a_folder_is_searched_but_not_its_hidden_folders():
    for name in ("suite/b.lstmdbg", "suite/a/deep.lstmdbg", "suite/.venv/other.lstmdbg", "empty/notes.txt"):
        write(name, FILES["good"])
    assert [Path(each["path"]).stem for each in outcomes("suite")] == ["deep", "b"]
    result = cli("run", "empty")
    assert result.exit_code == 2
    assert "holds no .lstmdbg file" in result.stderr


def test_a_changed_input_is_reported():
    table = "value\n1\n2\n3\n4\n"
    digest = hashlib.sha256(table.encode()).hexdigest()
    name = write("in/saved.lstmdbg", f"# sha256 {digest} t.csv\nopen data=t.csv window=2\nassert t == 0\n")
    Path("in/t.csv").write_bytes(table.encode())
    assert outcomes(name)[0]["warnings"] == []
    write("in/t.csv", table + "5\n")
    assert "t.csv has changed" in cli("run", "-q", name).stderr
    assert "t.csv has changed" in outcomes(name)[0]["warnings"][0]


def test_json_and_junit_agree():
    report = json.loads(run(*FILES, options=["--json", "--junit", "out/report.xml"]).stdout)
    assert report["counts"] == {"passed": 1, "failed": 1, "error": 1, "unchecked": 1}
    good, wrong, *_ = report["scenarios"]
    assert (good["title"], good["assertions"], good["line"], wrong["line"]) == ("A title", 1, None, 4)
    [suite] = ElementTree.parse("out/report.xml").getroot()
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    cases = {case.get("name"): [child.tag for child in case] for case in suite}
    assert cases == {"good": [], "wrong": ["failure"], "broken": ["error"], "silent": ["skipped"]}
    assert wrong["replay"] in suite.find("*/failure").text


@settings(max_examples=50)
@given(st.text(st.characters() | st.sampled_from('\0\x1b\ufffe\uffff\udc80<&"]>')))
def test_junit_is_well_formed_whatever_the_text(text):
    outcome = Outcome(text, status="failed", message=f"{text}!", warnings=[text])
    assert ElementTree.fromstring(as_junit([outcome])).find(".//failure").text.endswith("!")


def test_junit_does_not_overwrite_a_scenario():
    assert cli("run", "--junit", "good.lstmdbg", "wrong.lstmdbg").exit_code == 2
    assert Path("good.lstmdbg").read_text() == FILES["good"]


def test_escapes_in_a_scenario_stay_text():
    write("odd.lstmdbg", "# \x1b[2J\n" + OPEN + "echo \x1b[31m\nassert False, '\x1b[1m'\n")
    result = CliRunner().invoke(main, ["run", "odd.lstmdbg"], color=True)
    assert result.exit_code == 1
    assert "\x1b" not in result.output
    assert "\\x1b[2J" in result.stdout


def test_bundled_scenarios_are_listed_and_run_by_name_from_anywhere():
    assert "A first tour" in cli("scenarios").stdout
    assert "\nopen data=data/three_values.csv" in cli("scenarios", "by-hand").stdout
    assert outcomes("by-hand")[0]["status"] == "passed"
    assert "did you mean by-hand?" in cli("run", "by-hnd").stderr
    assert cli("run").exit_code == 2


def test_run_imports_no_terminal_front_end():
    code = (
        "import sys; from lstmdbg.cli import main\n"
        "try: main(['run', '-q', 'good.lstmdbg'])\n"
        "finally: print({'textual', 'prompt_toolkit'} & set(sys.modules))"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert shown.endswith("set()\n")
