"""`policy.explain` against the kernel, on generated trees, profiles and paths.

A failure names its seed. CORRAL_TEST_SEEDS=N tries more of them.
"""

import json
import os
import random
import socket
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from corral_daemon.local.profiles.explain import SET_ASIDE
from harness import RpcError
from sandbox.tools import HOSTS, folder_in

SEEDS = int(os.environ.get("CORRAL_TEST_SEEDS", "6"))
INTERPRETER = os.path.realpath(sys.executable)
SYSTEM = ["/usr", "/lib", "/lib64", "/etc", sys.base_prefix]
SPECIAL = ["ws/.git", "ws/.claude", "home/.ssh", "home/.aws", "home/.config/gh", "out/.git"]

# Tries each operation, undoes what it made, and prints which succeeded.
PROBE = """
import json, os, socket, sys

def read(path):
    os.listdir(path) if os.path.isdir(path) else open(path).close()

def write(path):
    if os.path.isdir(path):
        path += "/fresh"
    if os.path.exists(path):
        return os.close(os.open(path, os.O_WRONLY))
    if os.path.exists(parent := os.path.dirname(path)):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT))
        return os.unlink(os.path.realpath(path))
    write(parent)

def connect(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(path)

def succeeds(operation, path):
    try:
        globals()[operation](path)
    except OSError:
        return False
    return True

print(json.dumps([succeeds(*each) for each in json.loads(sys.argv[1])]))
"""


class World:
    """A random tree under `root`. No link leads out of it."""

    def __init__(self, rng, root, stack):
        self.rng, self.root = rng, root
        self.folders = [root / name for name in ("ws", "home", "out")]
        self.folders += [root / name for name in SPECIAL if rng.random() < 0.5]
        for _ in range(10):
            self.folders.append(rng.choice(self.folders) / rng.choice("abc"))
        for folder in self.folders:
            folder.mkdir(parents=True, exist_ok=True)
        self.files = [folder / "f" for folder in self.folders] + [root / "home/.netrc"]
        for file in self.files:
            file.touch()
        self.sockets = [rng.choice(self.folders) / f"s{n}" for n in range(3)]
        for path in self.sockets:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            listener.listen(1000)
        self.absent = [rng.choice(self.folders) / name for name in ("no", "none", "not/there")]
        self.absent += [root / name for name in SPECIAL if not (root / name).exists()][:2]
        self.links = []
        for number in range(6):
            link = rng.choice(self.folders) / f"l{number}"
            target = rng.choice(self.folders * 2 + self.files + self.absent[:2] + self.links)
            link.symlink_to(rng.choice([target, os.path.relpath(target, link.parent)]))
            self.links.append(link)

    def some(self, paths, most):
        return [str(path) for path in self.rng.sample(paths, self.rng.randint(0, most))]

    def profile(self):
        rng, present = self.rng, self.folders * 2 + self.files
        anything = present[1:] + self.links * 2 + self.absent * 2
        files = {
            "write": self.some(present, 3),
            "read_only": self.some(anything, 3),
            "deny": self.some(anything, 3),
        }
        if rng.random() < 0.3:
            files[rng.choice(["deny", "read_only"])].append(
                rng.choice(["**/[ab]", "*/f", "**/no*"])
            )
        if rng.random() < 0.4:
            files["read"] = SYSTEM + self.some(present + self.absent + self.links, 4)
        return {
            "extends": rng.choice(["workspace", "workspace", "read-only"]),
            "files": files,
            "network": {"unix_sockets": self.some(self.sockets * 3 + self.folders, 2)},
        }

    def change(self):
        """What the host may do once the session is open."""
        for path in self.rng.sample(self.absent, 2):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def questions(self):
        paths = [*self.folders, *self.files, *self.links, *self.absent]
        paths += [link / "f" for link in self.links if link.is_dir()]
        paths += [f"{folder}/.." for folder in self.rng.sample(self.folders + self.links, 4)]
        paths = [str(p) for p in dict.fromkeys(paths) if ".." not in str(p) or os.path.isdir(p)]
        return [
            *(("read", path) for path in paths if os.path.exists(path)),
            *(("write", path) for path in paths),
            *(("connect", str(path)) for path in self.sockets),
        ]


def kernel(session, questions):
    id = session.start(INTERPRETER, "-I", "-S", "-c", PROBE, json.dumps(questions))
    return json.loads(session.read_until(id, b"]"))


def compare(daemon, client, root, seed, seen):
    rng = random.Random(seed)
    with ExitStack() as stack:
        world = World(rng, root, stack)
        profile = world.profile()

        def open_session(profile):
            env = {**daemon.env, "HOME": str(root / "home")}
            session = daemon.session(client, cwd=str(root / "ws"), env=env, profile=profile)
            stack.callback(session.call, "session.close")
            return session

        try:
            session = open_session(profile)
        except RpcError as error:
            assert error.code == "invalid_profile", (seed, error, profile)
            return []
        if rng.random() < 0.5:
            world.change()
        questions = world.questions()
        assert all(kernel(open_session("danger-full-access"), questions)), seed

        def disagreements(when):
            explained = [
                session.call("policy.explain", operation=operation, target=path)
                for operation, path in questions
            ]
            wrong = []
            for question, said, did in zip(
                questions, explained, kernel(session, questions), strict=True
            ):
                if said["private"]:  # The host's file is not there to read or connect to.
                    if question[0] != "write" and did and not os.path.isdir(question[1]):
                        wrong.append(f"seed {seed}, {when}: {question} is not private")
                elif (said["allowed"] or said["note"] == SET_ASIDE) != did:
                    wrong.append(f"seed {seed}, {when}: {question} gave {did}, but {said}")
                seen[question[0], "private" if said["private"] else did] += 1
            return explained, wrong

        try:
            explained, wrong = disagreements("as opened")
        except RpcError as error:  # What the host has created is denied, and holds a root.
            assert error.code == "invalid_profile", (seed, error, profile)
            return []
        offers = [(q, e["grant"]) for q, e in zip(questions, explained, strict=True) if e["grant"]]
        for question, grant in rng.sample(offers, min(len(offers), 2)):
            session.call("session.grant", grant=grant)
            if not kernel(session, [question])[0]:
                wrong.append(f"seed {seed}: {grant} does not allow {question}")
            seen["grant"] += 1
        wrong += disagreements("with grants")[1]
        return [*wrong, str(profile)] if wrong else []


@pytest.mark.timeout(20 * SEEDS)
@pytest.mark.parametrize(
    ("host", "parent"),
    [*((host, "/var/tmp") for host in ("root", "user", "abi2", "brokered")), ("root", "/tmp")],
)
def test_explain_agrees_with_the_kernel(shared_daemons, host, parent):
    wrapper, variables = HOSTS[host]
    daemon = shared_daemons(wrapper, **variables)
    client, seen, wrong = daemon.connect(), Counter(), []
    for number in range(SEEDS):
        with folder_in(parent) as root:
            found = compare(daemon, client, Path(root), f"{host}{parent}{number}", seen)
            wrong += [line.replace(str(root), "") for line in found]
    client.close()
    assert not wrong, "\n".join(wrong)
    # The generator must keep reaching both answers.
    for operation in ("read", "write"):
        assert min(seen[operation, True], seen[operation, False]) > SEEDS, seen
    assert seen["connect", False]
    assert seen["grant"] > SEEDS / 2
