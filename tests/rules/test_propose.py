import shlex

import pytest

from corral_daemon.policy.rules import PrefixRule, RuleSet, propose_prefix
from corral_daemon.policy.rules.declarations import Declarations


@pytest.mark.parametrize(
    ("script", "wanted", "saved"),
    [
        ("make check -j4", "make check", "make check"),
        ("make check -j4", "", "make check -j4"),
        ("make check", "make install", "make check"),
        ("make check", "make check -j4", "make check"),
        ("cd sub && CI=1 make check >log 2>&1", "", "make check"),
        ("make check | tail", "make", "make"),
        ("bash -lc 'make check'", "bash -lc", "make check"),
        ("git pull -r", "git", "git pull -r"),
        ("git pull -r", "git pull", "git pull"),
        ("git -C sub pull", "git -C sub", "git -C sub pull"),
        ("python3 -m pytest -q", "python3 -m pytest", "python3 -m pytest"),
        ("python3 -u a.py", "python3 -u", "python3 -u a.py"),
        ("sudo make install", "sudo", "sudo make install"),
        ("timeout 5 make check", "timeout 5", "timeout 5 make check"),
        ("uv run pytest -q", "uv run pytest", "uv run pytest"),
        ("npm run test", "npm run", "npm run test"),
        ("rm -rf build", "rm -rf", "rm -rf build"),
        ("pytest tests/*.py", "pytest", "pytest"),
    ],
)
def test_a_prefix_is_proposed(script, wanted, saved):
    prefix = propose_prefix(script, shlex.split(wanted))
    assert prefix == shlex.split(saved)
    ruleset = RuleSet([Declarations([PrefixRule(tuple(prefix)), PrefixRule(("tail",))])])
    assert ruleset.judge_script(script).decision == "allow"


BROAD = """
bash|/bin/sh -c|zsh -lc|bash -o pipefail -c|python|/usr/bin/python3.11|python3 -c|python3 -
|python3 -m|python3 -W ignore|python3.13t -c|node -e|node20|perl -e|git|git -c a=b|env|env A=1
|sudo|sudo -u root|sudo python3|timeout 5|nice -n 1 env|xargs|eval|uv run|uv run python|npx
|npm exec|uv tool run|ssh host|find|rm -rf"""


@pytest.mark.parametrize("broad", BROAD.split("|"))
def test_a_broad_prefix_is_never_proposed(broad):
    words = broad.split()
    assert propose_prefix(words, None) is None
    assert propose_prefix([*words, "a", "b"], words) != words


@pytest.mark.parametrize(
    "script", ["", "cd x", "a; b", "a $x", "a *", "PATH=. a", "a 'b", "a $(b)", "a \udcff"]
)
def test_nothing_is_proposed_but_one_certain_command(script):
    assert propose_prefix(script, None) is None
