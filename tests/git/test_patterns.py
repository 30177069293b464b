"""The rule by name, as the C library reads it."""

import ctypes
import os
import struct
import subprocess

import pytest

from corral_daemon.local.workspace.git.names import commit_patterns, may_commit
from git.helpers import commit

libc = ctypes.CDLL(None)
NESTS = ["", "worktrees/w/", "modules/m/", "modules/a/logs/b/", "modules/a/modules/refs/"]


def permitted(folder, path):
    allowed, refused = (
        any(libc.fnmatch(os.fsencode(pattern), os.fsencode(path), 0) == 0 for pattern in patterns)
        for patterns in commit_patterns(folder)
    )
    assert may_commit(folder, path) == (allowed and not refused)
    return allowed and not refused


@pytest.mark.parametrize("nest", NESTS)
def test_names(nest):
    for name in (
        "HEAD.lock",
        "index",
        "refs/heads/a/b",
        "refs/remotes/o/a",
        "objects/ab/tmp_obj_x",
    ):
        assert permitted("/r/.git", f"/r/.git/{nest}{name}")
    for name in (
        *("config", "config.lock", "config.worktree", "commondir", "gitdir", "hooks", "hooks/HEAD"),
        *("hooks/pre-commit", "info/attributes", "objects/info/alternates", "objects/info"),
        *("rebase-merge/git-rebase-todo", "sequencer/todo", "MERGE_RR", "sharedindex.0"),
    ):
        assert not permitted("/r/.git", f"/r/.git/{nest}{name}"), name


@pytest.mark.parametrize("name", ["a*", "a?", "[ab]", "a\\b", "[!a]", "a]"])
def test_the_folders_own_name_is_no_pattern(name):
    assert permitted(f"/{name}", f"/{name}/HEAD")
    assert not any(permitted(f"/{name}", f"/{other}/HEAD") for other in ("a", "b", "ab"))


def test_all_that_git_creates_is_covered(tmp_path):
    def run(script):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "EMAIL": "n@example.invalid"}
        env |= {"GIT_AUTHOR_NAME": "n", "GIT_COMMITTER_NAME": "n"}
        subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, check=True)

    run(f"git init -qb main; {commit('a')}; git tag old; git pack-refs --all")
    folder, watcher = str(tmp_path / ".git"), libc.inotify_init1(os.O_NONBLOCK)
    written = 0x2 | 0x80 | 0x100 | 0x200  # Modified, moved here, created or deleted.
    watched = {
        libc.inotify_add_watch(watcher, os.fsencode(p), written): p for p, _, _ in os.walk(folder)
    }
    run(
        f"git switch -qc side; {commit('b')}; git switch -q main; echo 2 >a; git commit -qm a2 a;"
        "echo 3 >a; touch u; git stash -qu; git merge -q side -m m; git stash pop -q;"
        "git reset -q --hard; git tag -am t t; git tag -d old"
    )
    with open(watcher, "rb", buffering=0) as file:
        events, paths = file.read(1 << 20), set()
    while events:
        id, _, _, size = struct.unpack_from("iIII", events)
        paths.add(os.path.join(watched[id], os.fsdecode(events[16 : 16 + size].rstrip(b"\0"))))
        events = events[16 + size :]
    assert f"{folder}/index.lock" in paths
    assert [path for path in paths if not permitted(folder, path)] == []
