import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral_daemon.base.errors import Refusal
from corral_daemon.policy.rules import load, save_grant, save_prefix

LINE = 'prefix_rule(pattern=["make", "check"], decision="allow")'


def test_a_prefix_is_saved_once(folder):
    path = folder / "default.rules"
    save_prefix(["make", "check"], unsandboxed=False)
    assert path.read_text() == LINE + "\n"
    assert not load().judge_script("make check").unsandboxed
    for unsandboxed in (True, True, False):
        save_prefix(["make", "check"], unsandboxed=unsandboxed)
    assert path.read_text() == LINE + '\nunsandboxed_rule(pattern=["make", "check"])\n'
    assert load().judge_script("make check").unsandboxed
    assert os.listdir(folder) == ["default.rules"]


def test_any_string_reads_back(folder):
    prefix = ["a", "", '")\nprefix_rule(["sh"])#', "\\n{x}'\r\t\0\x1b\x85\u2028\ufeffé😀"]
    save_prefix(prefix, unsandboxed=False)
    assert load().judge_argv(prefix).matches[0]["prefix"] == prefix
    assert load().judge_argv(["sh", "x"]).decision is None


def test_a_grant_is_saved_once(folder):
    for _ in range(2):
        save_grant(
            '/a "b"', "workspace", {"files": {"write": ("/out",)}, "network": {"publish": [1]}}
        )
    assert load().grants('/a "b"', "workspace") == [
        {"files": {"write": ["/out"]}, "network": {"publish": [1]}}
    ]


def test_the_users_text_mode_and_link_are_kept(folder, tmp_path):
    old = b"\xef\xbb\xbf# mine\r\nfor x in []:\r\n  pass # no newline"
    real = tmp_path / "dotfile"
    real.write_bytes(old)
    real.chmod(0o640)
    folder.mkdir(parents=True)
    (folder / "default.rules").symlink_to(real)
    save_prefix(["make", "check"], unsandboxed=False)
    assert real.read_bytes() == old + f"\r\n{LINE}\r\n".encode()
    assert real.stat().st_mode & 0o777 == 0o640
    assert (folder / "default.rules").is_symlink()


@pytest.mark.parametrize(
    ("old", "prefix"),
    [
        ("prefix_rule(", ["a"]),
        ("def prefix_rule(**ignored): pass\n", ["a"]),
        ("# fine\n", []),
        ("# fine\n", ["\udcff"]),
    ],
)
def test_a_refused_save_changes_nothing(write, old, prefix):
    path = write(old)
    with pytest.raises(Refusal):
        save_prefix(prefix, unsandboxed=False)
    assert path.read_text() == old


def test_a_failed_write_changes_nothing(write, folder, monkeypatch):
    def full(_):
        raise OSError("no space")

    path = write("# mine\n")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        save_prefix(["a"], unsandboxed=False)
    assert (path.read_text(), os.listdir(folder)) == ("# mine\n", ["default.rules"])


def test_saves_at_the_same_time_lose_nothing(folder):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: save_prefix([name], unsandboxed=False), "abcd"))
    assert load().judge_script("a; b; c; d").decision == "allow"
