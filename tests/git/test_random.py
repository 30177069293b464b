"""Random git from two sessions and the host at once, amid cancels, kills and a full disk.

Whatever git acknowledged with an exit code of 0 must be there at the end. GIT_SEED and GIT_STEPS
choose another run, or a longer one.
"""

import contextlib
import itertools
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import RpcError, is_alive, until
from sandbox.tools import HOSTS

SEED = int(os.environ.get("GIT_SEED", "1"))
STEPS = int(os.environ.get("GIT_STEPS", "60"))

# Git reads HEAD before it locks the index, so two commits at once can undo each other even with no
# sandbox. People take turns at that, and so do these.
COMMIT = "echo $N >f$N; git add f$N; flock .turn git commit -qm $N f$N"
# Each with a test that passes for as long as its work is there.
OPERATIONS = [
    (COMMIT, 'test "$(git show main:f$N)" = $N'),
    (COMMIT, 'test "$(git show main:f$N)" = $N'),
    ("echo $N >s$N; git add s$N", 'test "$(git show :s$N)" = $N'),
    ("git branch b/$N", "git rev-parse --verify b/$N"),
    ("git tag -am $N t$N", "git cat-file tag t$N"),
    ("git branch o$N; git branch -m o$N r$N", "git rev-parse --verify r$N"),
    ("git remote add r$N https://example.invalid/$N", "git remote get-url r$N"),
    ("git pack-refs --all", "true"),
    ("git status", "true"),
    ("git notes --ref n$N add -m $N", "git log -p notes/n$N | grep +$N"),
    (
        "git worktree add -q --detach w$N; cd w$N; echo $N >file; git stash -qm $N",
        "git stash list | grep $N$",
    ),
]


class Run:
    def __init__(self, start_daemon, env, workspace):
        self._start_daemon, self._env, self._workspace = start_daemon, env, workspace
        self.daemon = start_daemon()
        self.acknowledged = []
        self.finished = threading.Event()
        self._numbers = itertools.count()

    def _choose(self, chance):
        script, check = chance.choice(OPERATIONS)
        start = f"set -e; N=x{next(self._numbers)}x;"
        return f"{start} {script}", f"{start} {check}"

    def as_the_host(self, chance):
        for _ in range(STEPS):
            script, check = self._choose(chance)
            argv = ["bash", "-c", script]
            done = subprocess.run(argv, cwd=self._workspace, env=self._env, capture_output=True)
            if done.returncode == 0:
                self.acknowledged.append(("host", check))

    def as_a_session(self, chance):
        session = None
        for step in range(STEPS):
            script, check = self._choose(chance)
            cancel_after = chance.random() / 30 if chance.random() < 0.2 else None
            try:
                session = session or self._open()
                call = session.begin("exec_command", {"cmd": script}, str(step))
                if cancel_after is not None and not session.client.answered(call, cancel_after):
                    session.call("tool.cancel", call_id=str(step))
                result = session.client.answer(call)
            except (OSError, EOFError, RpcError):
                session = None
                continue
            if result["status"] == "completed" and result["exec"]["exit_code"] == 0:
                self.acknowledged.append(("session", check))

    def _open(self):
        until(lambda: is_alive(self.daemon.process))
        return self.daemon.session(env=self._env, profile={"git": "commit"})

    def make_trouble(self, chance):
        for trouble in itertools.cycle((self._kill_daemon, self._fill_disk)):
            # By the work done, so that a slow machine gets no more of it.
            wanted = len(self.acknowledged) + chance.randint(3, 10)
            while len(self.acknowledged) < wanted:
                if self.finished.wait(0.01):
                    return
            trouble(chance)

    def _kill_daemon(self, _):
        self.daemon.process.kill()
        until(lambda: not is_alive(self.daemon.process))
        self.daemon = self._start_daemon()

    def _fill_disk(self, chance):
        filler = self._workspace / ".git/filler"
        with open(filler, "wb", buffering=0) as file, contextlib.suppress(OSError):
            free = os.statvfs(filler).f_bavail - chance.randrange(6)
            os.posix_fallocate(file.fileno(), 0, free * os.statvfs(filler).f_bsize)
        time.sleep(chance.random() / 10)
        filler.unlink()


@pytest.fixture
def daemon(shared_daemons):
    return shared_daemons()


@pytest.mark.timeout(120 + 2 * STEPS)
def test_nothing_acknowledged_is_lost(
    kind_of_host, small_disk, repository, start_daemon, env, host
):
    wrapper, variables = HOSTS[kind_of_host]
    host("git config gc.auto 0; git config maintenance.auto false; touch .turn")
    run = Run(lambda: start_daemon(wrapper, **variables), env, repository)
    chances = [random.Random(SEED * 10 + number) for number in range(4)]
    with ThreadPoolExecutor(4) as threads:
        trouble = threads.submit(run.make_trouble, chances.pop())
        try:
            roles = (run.as_the_host, run.as_a_session, run.as_a_session)
            for worker in [threads.submit(role, chances.pop()) for role in roles]:
                worker.result()
        finally:
            run.finished.set()
        trouble.result()

    run.daemon.session(env=env).output("true")
    assert {who for who, _ in run.acknowledged} == {"host", "session"}
    assert host("find .git -name '*.lock' -o -name 'corral-*.*'") == ""
    # A killed `git worktree add` leaves half of one, with or without a sandbox.
    host("for w in .git/worktrees/*; do test -s $w/index -a -s $w/commondir || rm -rf $w; done")
    host("git fsck --strict --no-dangling")
    lost = [check for _, check in run.acknowledged if not host(f"({check}) && echo 1", check=False)]
    assert lost == []
    assert host("git log --format= --name-only --diff-filter=D") == ""
