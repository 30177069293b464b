"""examples/agent.py, from a failing test suite to a commit."""

import subprocess
import sys
from pathlib import Path

import pytest

from ways.model import Use, check

AGENT = Path(__file__).parents[2] / "examples/agent.py"
TEST = """\
import unittest
from calc import add

class Add(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(2, 3), 5)
"""
FIX = """\
*** Begin Patch
*** Update File: calc.py
@@
-    return a {} b
+    return a + b
*** End Patch"""


@pytest.mark.parametrize("answer", ["y\n", ""])
def test_it_fixes_a_bug_and_commits_only_if_allowed(daemon, workspace, model, answer):
    def git(*arguments):
        command = ["git", *arguments]
        return subprocess.check_output(command, cwd=workspace, env=daemon.env, text=True)

    (workspace / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    (workspace / "test_calc.py").write_text(TEST)
    git("init", "-q")
    git("config", "user.name", "Test")
    git("config", "user.email", "test@example.com")
    git("add", ".")
    git("commit", "-qm", "Start")
    patient = {"yield_time_ms": 30_000}
    run_tests = Use("exec_command", {"cmd": "python -B -m unittest", **patient})
    model.script = [
        [run_tests],
        [Use("apply_patch", '{"input": '), Use("apply_patch", {"input": FIX.format("*")})],
        [Use("apply_patch", {"input": FIX.format("-")}), run_tests],
        [Use("exec_command", {"cmd": "git commit -qam 'Fix add'", **patient})],
        "Fixed.\x1b[2J",
    ]
    ran = subprocess.run(
        [sys.executable, AGENT, "scripted", "Fix the tests, and commit"],
        cwd=workspace,
        env={**daemon.env, "OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "none"},
        input=answer,
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.count("Allow?") == 1 and ran.stdout.endswith("Fixed.\\x1b[2J\n")
    assert '> exec_command {"cmd": "git commit' in ran.stdout.partition("Allow?")[0]
    last = model.requests[-1]
    check("chat", last["tools"], last["messages"])
    read = [message["content"] for message in last["messages"] if message["role"] == "tool"]
    wanted = ["FAILED", "failed to parse", "return a - b", "M calc.py", "\nOK", "exited with code"]
    assert [part for part, text in zip(wanted, read, strict=True) if part not in text] == []
    assert git("log", "--format=%s") == ("Fix add\nStart\n" if answer else "Start\n")
    assert git("status", "--porcelain") == ("" if answer else " M calc.py\n")
