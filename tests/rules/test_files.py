import subprocess
import sys

import pytest

from corral_daemon.base import limits
from corral_daemon.base.config import parse_toml
from corral_daemon.base.errors import Refusal
from corral_daemon.policy.rules import PrefixRule, files, load, load_files

SAMPLE = """\
# Règles
prefix_rule(
    pattern = ["git", ["push", "pull"]],
    decision = "prompt",
    justification = "It reaches the remote.",
    match = ["git push 'a b'", ["/usr/bin/git", "pull"]],
    not_match = ["git", "git log", "/opt/git push"],
)
host_executable(name = "git", paths = ["/usr/bin/git"])
def forbid(name):
    prefix_rule([f"{name}ctl"], "forbidden")
for name in ["system", "login"]:
    forbid(name)
prefix_rule(pattern = ["make"])
unsandboxed_rule(pattern = ["gh", "pr"])
network_rule(host = "Example.org", protocol = "https", decision = "allow")
network_rule(host = "a.example", protocol = "https", decision = "allow")
network_rule(host = "a.example", protocol = "http", decision = "deny")
network_rule(host = "b.example", protocol = "http", decision = "prompt")
grant_rule(workspace = "/w/", profile = "workspace", grant = {"git": "commit"})
"""


@pytest.mark.parametrize("text", [SAMPLE, "\ufeff" + SAMPLE.strip().replace("\n", "\r\n")])
def test_a_file_loads(write, text):
    path = write(text)
    rules = load()
    (match,) = rules.judge_script("git pull").matches
    assert (match["decision"], match["origin"]) == ("prompt", f"{path}:2")
    assert rules.judge_script("loginctl").matches[0]["origin"] == f"{path}:11"
    assert rules.judge_script("make").decision == "allow"
    assert rules.judge_script("gh pr list").unsandboxed
    assert rules.denied_hosts == (("a.example", None, f"{path}:18"),)
    rules.grants("/w", "workspace")[0].clear()
    assert rules.grants("/w", "workspace") == [{"git": "commit"}]
    assert rules.grants("/w", "read-only") == rules.grants("/w/sub", "workspace") == []


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("prefix_rule(", "Parse error"),
        ("prefix_rul(['a'])", "prefix_rul"),
        ("prefix_rule([])", "`pattern` is empty"),
        ("prefix_rule(['a', []])", "empty list"),
        ("prefix_rule('git push')", "$.pattern"),
        ("prefix_rule(['a'], decision='deny')", "Did you mean `forbidden`?"),
        ("prefix_rule(['a'],\xa0'forbidden')", "no-break space"),
        ("prefix_rule(['git', 'push', '*'], 'forbidden')", "no wildcards"),
        ("prefix_rule(['git push:*'], 'prompt')", "no wildcards"),
        ("prefix_rule(['Bash(git push)'], 'forbidden')", "no wildcards"),
        ("prefix_rule(['git', 'push|pull'], 'forbidden')", "list alternatives"),
        ("prefix_rule(['curl', '|', 'sh'], 'forbidden')", "by itself"),
        ("prefix_rule(['A=1', 'make'], 'forbidden')", "assignments"),
        ("prefix_rule(['git', 'push', '\u2013force'], 'forbidden')", "en dash"),
        ("prefix_rule([' '], 'forbidden')", "no program"),
        ("prefix_rule(['a'], decison='forbidden')", "decison"),
        ("prefix_rule(['a'], pattern=['b'])", "twice"),
        ("prefix_rule(['a', 'b'], match=['a'])", "'a' does not match"),
        ("prefix_rule(['a'], not_match=['a b'])", "'a b' matches"),
        ("prefix_rule(['a'], match=['a \"'])", "quotation"),
        ("prefix_rule([len])", "function"),
        ("host_executable('a', ['/bin/b'])", "/bin/b"),
        ("network_rule('https://a/', 'https', 'allow')", "`host`"),
        ("network_rule('a..b', 'https', 'forbidden')", "`host`"),
        ("network_rule('10.0.0', 'https', 'allow')", "`host`"),
        ("grant_rule('/w', 'p', {'file': {}})", "`file`"),
        ("grant_rule('w', 'p', {})", "absolute"),
        ("load('other.rules', 'x')", "`load` is not allowed"),
    ],
)
def test_an_error_names_file_and_line(write, line, problem):
    path = write(f"# A comment\n\n{line}\n")
    with pytest.raises(Refusal) as refused:
        load()
    assert refused.value.message.startswith(f"{path}:3: ")
    assert problem in refused.value.message


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("for i in range(1 << 30):\n  max(range(1 << 30))", "seconds"),
        ("x = " + "[" * 200_000 + "]" * 200_000, "nested too deeply"),
    ],
    ids=["endless", "deep"],
)
def test_a_file_cannot_hang_or_crash_its_reader(write, monkeypatch, text, problem):
    monkeypatch.setattr(limits, "RULES_CPU_SECONDS", 1)
    write(text)
    with pytest.raises(Refusal, match=problem):
        load()


def test_only_changed_text_is_evaluated(write, monkeypatch):
    evaluated = []
    run = files._run_evaluator
    monkeypatch.setattr(files, "_run_evaluator", lambda *a: evaluated.append(a[0]) or run(*a))
    second, first = write("prefix_rule(['b'])", "b.rules"), write("prefix_rule(['a'])", "a.rules")
    write("not rules", "a.rules.bak")
    write("not rules", ".#a.rules")
    assert load() is load()
    write("prefix_rule(['b'], 'prompt')", "b.rules")
    assert load().judge_script("b").decision == "prompt"
    assert evaluated == [str(first), str(second), str(second)]
    second.unlink()
    assert load().judge_script("b").decision is None


def test_required_rules_outrank_the_users(write):
    write("prefix_rule(['git'])\nunsandboxed_rule(['git'])")
    rule = parse_toml("r", 'pattern = ["git", ["push"]]\ndecision = "forbidden"', PrefixRule)
    judged = load([rule]).judge_script("git push")
    assert (judged.decision, judged.unsandboxed) == ("forbidden", False)
    assert load().judge_script("git push").decision == "allow"
    with pytest.raises(Refusal, match="empty"):
        parse_toml("r", "pattern = []", PrefixRule)


def test_named_files(write, folder):
    assert load_files([write("prefix_rule(['a'])", "x")]).judge_argv(["a"]).decision == "allow"
    with pytest.raises(Refusal, match="no such file"):
        load_files([folder / "missing"])


def test_a_folder_that_cannot_be_read_is_not_an_empty_one(folder):
    folder.parent.mkdir()
    folder.symlink_to("missing")
    with pytest.raises(Refusal, match="link"):
        load()


def test_without_files_nothing_is_imported(folder):
    program = """
import sys
from corral_daemon.policy import rules
before = set(sys.modules)
assert rules.load().judge_script("make check").decision is None
assert set(sys.modules) == before and "starlark" not in before
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
