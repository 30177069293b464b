import json
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness import UNPRIVILEGED
from sandbox.tools import put

EXAMPLES = Path(__file__).parents[2] / "examples/profiles"
ONE = '[[test]]\nname = "one"\nrun = "true"\n'


@pytest.mark.parametrize(
    ("name", "program", "in_set"),
    [("python", "python3", "@pypi"), ("node", "npm", "@npm"), ("rust", "cargo", "@cargo")],
)
def test_the_examples_pass_and_need_their_sandbox(start_daemon, name, program, in_set):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    # With no network, as a set would ask the real registry where its files are.
    rustup = os.getenv("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
    daemon = start_daemon([*UNPRIVILEGED, "--unshare-net"], RUSTUP_HOME=rustup)
    tests = EXAMPLES / f"{name}.test.toml"
    result = daemon.cli("policy", "test", tests)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not list(daemon.home.glob(".cache/corral/*"))

    result = daemon.cli("policy", "test", tests, "--json", "--profile", "danger-full-access")
    passed = [test["passed"] for test in json.loads(result.stdout)["tests"]]
    assert (result.returncode, passed[0], passed[-4:]) == (1, True, [False] * 4)

    profile = EXAMPLES / f"{name}.toml"
    shown = daemon.cli("policy", "show", "--profile", profile).stdout
    assert re.search(f":443 .*{in_set}", shown), shown


def test_each_difference_is_reported(daemon, root):
    tests = r"""
        fixtures = { "d/old" = "1", "d/gone" = "", "kept" = "" }
        [[test]]
        name = "all wrong <\u001b>"
        run = "printf 'a\\nb\\033\\n'; echo 2 >d/old; mv d/gone d/new; touch ../outside/x"
        stdout = "a\nc\n"
        output_has = "absent"
        output_lacks = "outside"
        denied = []
        changed = "kept"
        unchanged = "d"
        [[test]]
        name = "typo"
        run = "no-such-program"
        exit = "nonzero"
        [[test]]
        name = "slow"
        run = ["sleep", "600"]
        exit = "any"
        timeout = 0.1
        [[test]]
        name = "no denial"
        run = "false"
        exit = 1
        denied = { operation = "read", target = "kept" }
        [[test]]
        name = "fresh fixtures"
        run = "cat d/old"
        stdout = "1"
    """
    result = daemon.cli("policy", "test", put(root / "t.toml", tests), "--junit", root / "t.xml")
    assert result.returncode == 1
    assert "\x1b" not in result.stdout
    for text in [
        *("- exit: 0", "+ exit: 1", r"- stdout: 'c\n'", r"+ stdout: 'b\x1b\n'"),
        *("- output has: 'absent'", "- output lacks: 'outside'", "+ denied: write /"),
        *("+ unchanged: kept", "+ changed: d/old", "+ removed: d/gone", "+ created: d/new"),
        *("+ exit: 127", "+ still running", "- denied: read kept", "1 passed, 4 failed"),
    ]:
        assert text in result.stdout
    suite = ElementTree.parse(root / "t.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("5", "4")
    assert [len(case) for case in suite] == [1, 1, 1, 1, 0]


def test_a_real_workspace_rules_and_a_file_saved_on_windows(start_daemon, root):
    daemon = start_daemon()
    put(daemon.config / "rules/a.rules", 'prefix_rule(["mkdir"], "forbidden")')
    tests = """\ufeffworkspace = "ws"
        [[test]]
        name = "real"
        run = '''
        touch made
        '''
        changed = "made"
        [[test]]
        name = "ruled out"
        run = "mkdir folder"
        exit = "rejected"
    """
    result = daemon.cli("policy", "test", put(root / "t.toml", tests.replace("\n", "\r\n")))
    assert result.returncode == 0, result.stdout + result.stderr
    assert os.listdir(root / "ws") == ["made"]


def test_text_that_the_locale_cannot_spell(daemon, root):
    env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket), "LC_ALL": "C", "PYTHONUTF8": "0"}
    tests = put(root / "t.toml", ONE + 'fixtures = {"café" = ""}')
    result = daemon.cli("policy", "test", tests, env=env)
    assert (result.returncode, "Set PYTHONUTF8=1" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "`test`"),
        ("[[test]\n", "line 1"),
        (ONE + "exits = 1", "`exits` - at `$.test[0]`"),
        (ONE + 'exit = "no"', "$.test[0].exit"),
        (ONE + 'denied = {operation = "eat", target = "x"}', "$.test[0].denied.operation"),
        (ONE + ONE, "$.test[1].name"),
        (ONE + 'fixtures = {"../../x" = ""}', "$.test[0].fixtures"),
        (ONE + 'fixtures = {"~//x" = ""}', "$.test[0].fixtures"),
        (ONE + 'home = "."\nfixtures = {"~/x" = ""}', "real home"),
        ('workspace = "."\nfixtures = {x = ""}\n' + ONE, "real workspace"),
        ('workspace = "none"\n' + ONE, "$.workspace"),
        ('profile = "none.toml"\n' + ONE, "none.toml does not exist"),
    ],
)
def test_errors_name_file_and_key(daemon, root, text, cause):
    result = daemon.cli("policy", "test", put(root / "t.toml", text))
    assert (result.returncode, result.stdout) == (2, "")
    assert f"{root}/t.toml: " in result.stderr
    assert cause in result.stderr
    assert os.listdir(root) == ["t.toml"]


def test_a_denial_that_the_command_hides_is_seen(corral, root):
    put(root / "p.toml", '[files]\ndeny = [".env"]')
    hiding = 'run = "cat .env 2>/dev/null; true"'
    tests = f"""
        profile = "p.toml"
        fixtures = {{ ".env" = "A=1", "open" = "" }}
        test = [
            {{ name = "none", {hiding}, denied = [] }},
            {{ name = "that", {hiding}, denied = {{ operation = "read", target = ".env" }} }},
            {{ name = "clean", run = "cat open; ls -l; id; git --version", denied = [] }},
        ]
    """
    found = json.loads(corral("policy", "test", put(root / "t.toml", tests), "--json").stdout)
    assert [test["passed"] for test in found["tests"]] == [False, True, True], found
