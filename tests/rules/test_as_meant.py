"""A rule that restricts matches what its author meant, and one that allows only what it says."""

import pytest

from corral_daemon.base import misnamed
from corral_daemon.base.errors import Refusal
from corral_daemon.policy import requirements
from corral_daemon.policy.rules import RuleSet, load
from corral_daemon.policy.rules.declarations import StarlarkCall, declare


def rules(pattern, decision="forbidden", **examples):
    call = StarlarkCall("prefix_rule", 1, [pattern, decision], examples)
    return RuleSet([declare("a.rules", [call])])


@pytest.mark.parametrize(
    "pattern",
    [
        ["git push"],
        ["git", "push "],
        [" git", "push"],
        ["git\xa0push"],
        ["git", "pu\u200bsh"],
        ["Git", "PUSH"],
        ["git, push"],
        ["git", "'push'"],
        ["git", "push", ""],
        ["git", "push origin"],
        ["git", ["pull", "push origin"]],
        [["hg push", "git push"]],
        ["/usr/bin/git", "push"],
        ["~/bin/git push"],
        ["/bin/bash", "-lc", "git push"],
    ],
    ids=str,
)
def test_a_pattern_that_is_not_word_for_word(pattern):
    assert rules(pattern).judge_script("git push origin main").decision == "forbidden"
    assert rules(pattern).judge_script("git log").decision is None
    assert rules(pattern, "allow").judge_script("git push origin main").decision is None


def test_an_example_keeps_a_rule_to_one_path():
    one = rules(["/usr/bin/python"], not_match=["python"])
    assert one.judge_script("/usr/bin/python a.py").decision == "forbidden"
    assert one.judge_script("python a.py").decision is None


@pytest.mark.parametrize(
    ("pattern", "script"),
    [
        (["psql", "-c", "SELECT * FROM a"], "psql -c 'SELECT * FROM a'"),
        (["/opt/My App/run"], "'/opt/My App/run' now"),
        (["rm", "-rf", "*"], "rm -rf *"),
        (["git", "branch", "-D"], "git branch -D old"),
        (["/usr/bin/git", "push"], "/usr/bin/git push"),
        (["Rscript"], "Rscript a.R"),
    ],
)
def test_a_pattern_that_is_right_as_it_stands(pattern, script):
    (match,) = rules(pattern).judge_script(script).matches
    assert match["decision"] == "forbidden"


def test_examples_say_that_a_pattern_is_literal():
    assert rules(["ls", "*"], match=["ls '*'"]).judge_script("ls '*'").decision == "forbidden"
    literal = rules(["echo", "a b"], not_match=["echo a b"])
    assert literal.judge_script("echo a b").decision is None
    assert literal.judge_script("echo 'a b'").decision == "forbidden"


def test_an_example_may_have_a_comment():
    examples = {"match": ["echo a#b '#' # it's so"], "not_match": ["echo # a#b, isn't it"]}
    assert rules(["echo", "a#b", "#"], **examples).judge_script("echo a#b '#'").matches


def test_an_administrators_patterns_are_read_alike(tmp_path, monkeypatch, folder):
    path = tmp_path / "requirements.toml"
    monkeypatch.setattr(requirements, "PATH", str(path))
    path.write_text('[[rules]]\npattern = ["git push"]\ndecision = "forbidden"')
    assert load(requirements.Requirements.load().rules).judge_script("git push").matches
    path.write_text('[[rules]]\npattern = ["git", "*"]\ndecision = "forbidden"')
    with pytest.raises(Refusal, match="no wildcards"):
        requirements.Requirements.load()
    path.rename(tmp_path / "requirement.toml")
    with pytest.raises(Refusal, match=r"Corral reads requirements\.toml"):
        requirements.Requirements.load()


@pytest.mark.parametrize("name", ["a.rule", "a.RULES", "a.rules.txt", "a.rules ", "a.codexpolicy"])
def test_a_file_that_would_not_be_read_is_refused(write, name):
    write("", name)
    with pytest.raises(Refusal, match=r"name it a\.rules"):
        load()


def test_files_that_may_be_put_aside_are_not_refused(write, folder):
    for name in ("a.rules.off", "a.rules~", "README", "mine.txt"):
        write("prefix_rule(['a'])", name)
    (folder / "team").mkdir()
    write("prefix_rule(['a'])", "team/a.rules")
    assert load().judge_script("a").decision is None
    warned = [text.partition(":")[0] for text in misnamed.unread_rules(str(folder))]
    assert warned == [str(folder / "mine.txt"), str(folder / "team")]
