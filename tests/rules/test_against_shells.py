"""Random scripts, run by real shells that find only stub programs on their PATH."""

import random
import shlex
import shutil
import subprocess

import pytest

from corral_daemon.policy.rules import PrefixRule, RuleSet
from corral_daemon.policy.rules.declarations import Declarations

REAL = ("env", "nice", "timeout", "xargs", "cat")
ALLOWED = [PrefixRule((name,)) for name in ("ok", "echo", "command", "eval", *REAL)]
# With no rule against `bad`, only an honest reading keeps a script from being allowed.
ALLOWING = RuleSet([Declarations(ALLOWED)])
FORBIDDING = RuleSet([Declarations([*ALLOWED, PrefixRule(("bad", "x"), "forbidden")])])

LEAVES = [
    "ok",
    "ok a",
    "bad x",
    "b'a'd \\x",
    "bad >f x",
    "ok 'bad x'",
    "ok # bad x\nok",
    "ok \\\n a",
]
FORMS = [
    *("@; @", "@ && @", "@ | @", "@\n@", "( @ )", "{ @; }", "if @; then @; fi"),
    *("for v in a; do @; done", "case a in b) @;; a) @;; esac", "case a in (a) @;; esac"),
    *("ok $( @ )", 'ok "$( @ )"', "ok ${u:-$( @ )}", 'ok "${u:-"$( @ )"}"', "v=$( @ )"),
    *("cat <( @ )", "cat <<E#\n$( @ )\nE#\nok", "cat <<'E#'\n@\nE#\nok", "sh <<'E#'\n@\nE#\nok"),
    *("f#() { @; }; f#", "ok %", "bash -c %", "sh -c %", "eval %", "echo % | bash"),
    *("env A=1 nice -n 1 bash -c %", "timeout 60 sh -c %", "echo a | xargs bash -c %"),
]
# No slash, so nothing is written outside the test's folder, and nothing that loops.
NOISE = [
    *"'\"\\`$(){}#;|<>\n\t =*!-",
    *("\\\n", "$(", "${", "$'", "<<", "&&", "&>", ">&", "bad x", "; bad x", "\nbad x\n", "E1"),
]


def generate(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(LEAVES)
    script = ""
    for character in rng.choice(FORMS):
        if character in "@%":
            inner = generate(rng, depth - 1)
            script += inner if character == "@" else shlex.quote(inner)
        else:
            script += str(depth) if character == "#" else character
    return script


def damage(rng, script):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(script) + 1)
        script = script[:at] + rng.choice(NOISE) + script[at + rng.randrange(2) :]
    return script


@pytest.fixture
def runs_bad(tmp_path):
    programs, work = tmp_path / "bin", tmp_path / "work"
    programs.mkdir()
    work.mkdir()
    for name in ("bash", "sh", *REAL):
        (programs / name).symlink_to(shutil.which(name))
    log = tmp_path / "log"
    for name, body in (("ok", ":"), ("bad", f"echo >>{shlex.quote(str(log))}")):
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)

    def run(shell, script):
        log.write_text("")
        subprocess.run(
            [programs / shell, "-c", "--", script],
            cwd=work,
            env={"PATH": str(programs), "HOME": str(work)},
            stdin=subprocess.DEVNULL,
            capture_output=True,  # Waits for whatever the shell leaves running, too.
            timeout=60,
        )
        return bool(log.read_text())

    return run


def test_what_bash_runs_in_a_well_formed_script_is_seen(runs_bad):
    rng = random.Random(1)
    scripts = [generate(rng, 3) for _ in range(300)]
    ran = [script for script in scripts if runs_bad("bash", script)]
    assert len(ran) > 50
    assert [s for s in ran if FORBIDDING.judge_script(s).decision != "forbidden"] == []


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_an_allowed_script_runs_nothing_else(runs_bad, shell):
    rng = random.Random(2)
    scripts = {damage(rng, generate(rng, 2)): None for _ in range(8000)}
    allowed = [s for s in scripts if "bad" in s and ALLOWING.judge_script(s).decision == "allow"]
    assert len(allowed) > 200
    assert [script for script in allowed if runs_bad(shell, script)] == []
