"""The net diff since a mark, checked with `git apply`."""

import random
import shutil
import subprocess

import pytest

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.files import Change
from corral_daemon.handlers.patch import tracker
from corral_daemon.handlers.patch.pacing import no_pause
from corral_daemon.handlers.patch.unified import Version, unified
from harness import RpcError
from patch.helpers import add, applied, apply, contents, delete, fill, move, update


def git_apply(folder, diff):
    env = {"PATH": "/usr/bin:/bin", "GIT_CEILING_DIRECTORIES": str(folder.parent)}
    done = subprocess.run(["git", "apply"], cwd=folder, env=env, input=diff, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_diff_since_each_mark_applies(session, root, workspace):
    odd = 'a "b"\té'
    files = {"crlf": "a\r\nb", "raw": b"\xff\0\na\n", odd: "a\n", "x y": "a\n", "tool": "a\n"}
    fill(workspace, files | {"empty": "", "file": "a\n"})
    (workspace / "tool").chmod(0o755)
    for name in ("link", "link2"):
        (workspace / name).symlink_to("crlf")
    marks = {0: shutil.copytree(workspace, root / "0", symlinks=True)}
    for lines in (
        [*(update(name, "-a", "+c") for name in ("link", "raw", odd, "x y")), add("brief", "x")],
        [move("tool", "bin/tool", "+b"), delete("empty"), add("blank"), delete("link2")],
        [update("crlf", "+d"), delete("link"), add("link", "x"), delete("file"), add("file/f")],
        [delete("brief"), update("x y", "-c", "+a")],
    ):
        mark = session.call("patch.mark")["mark"]
        marks[mark] = shutil.copytree(workspace, root / str(mark), symlinks=True)
        applied(session, *lines)
    apply(session, add("failed"), delete("missing"))
    for mark, copy in marks.items():
        answer = session.call("patch.diff", mark=mark)
        git_apply(copy, answer["diff"])
        assert contents(copy) == contents(workspace) and not answer["omitted"]
        assert (copy / "bin/tool").stat().st_mode & 0o100
    assert not any(name in session.call("patch.diff")["diff"] for name in (b"brief", b"x y"))
    assert session.call("patch.diff", **session.call("patch.mark"))["diff"] == b""
    with pytest.raises(RpcError, match="unknown_mark"):
        session.call("patch.diff", mark=99)


def test_what_is_left_out_is_named(session, workspace):
    fill(workspace, {"big": (b"x" * 1023 + b"\n") * (limits.TRACKED_FILE_BYTES // 1024 + 1)})
    applied(session, update("big", "+y"), add("/tmp/scratch", "x"), add("small", "x"))
    answer = session.call("patch.diff")
    assert answer["diff"].endswith(b"+++ b/small\n@@ -0,0 +1,1 @@\n+x\n")
    assert answer["omitted"] == [
        {"path": "/tmp/scratch", "reason": "outside"},
        {"path": str(workspace / "big"), "reason": "too_large"},
    ]


def test_random_diffs_apply(root):
    choose, diffs, wanted = random.Random(0), [], {}
    for name in map(str, range(300)):
        words = [b"%d\n" % n for n in range(choose.choice([2, 10, 1000]))] + [b"\n", b"a\r\n"]
        old = choose.choices(words, k=choose.choice([0, 1, 20, 400]))
        new = old.copy()
        for _ in range(choose.randrange(1, 12)):
            at = choose.randint(0, len(new))
            new[at : at + choose.randrange(4)] = choose.choices(words, k=choose.randrange(4))
        before, wanted[name] = (b"".join(t) + choose.choice([b"", b"end"]) for t in (old, new))
        fill(root, {name: before})
        diffs.append(unified(name, Version(0o100644, before), Version(0o100644, wanted[name])))
    git_apply(root, b"".join(diffs))
    assert contents(root) == wanted


@pytest.mark.parametrize("shape", [b"line %d\n", b"same%.0a\n"])
def test_far_apart_changes_make_a_small_diff(shape):
    old = [shape % n for n in range(20_000)]
    new = [b"new\n", *old[1:9000], b"new\n", *old[9000:-1], b"last\n"]
    before, after = (Version(0o100644, b"".join(lines)) for lines in (old, new))
    assert len(unified("f", before, after)) < 500


def test_memory_is_bounded_and_the_latest_mark_is_served_first(monkeypatch):
    for name, value in {"TRACKED_BYTES": 1000, "MARKS": 4, "TRACKED_VERSIONS": 50}.items():
        monkeypatch.setattr(limits, name, value)
    kept = tracker.Tracker()

    def create(number):
        path = f"/w/{number}"
        kept.add([Change(None, path, new=b"x" * 300)], {path: 0o100644}, "/w")

    for number in range(50):
        mark = kept.mark()
        create(number)
    assert sum(len(net.after.data or b"") for net in kept.since(0)) <= 1000
    assert len(tracker.diff(kept.since(0), "/w", no_pause)[1]) == 47
    diff, omitted = tracker.diff(kept.since(mark), "/w", no_pause)
    assert b"b/49" in diff and not omitted
    with pytest.raises(Refusal, match="latest 4"):
        kept.since(1)
    create(50)
    with pytest.raises(Refusal, match="too many files"):
        kept.since(0)
    mark = kept.mark()
    create(51)
    assert len(kept.since(mark)) == 1
