"""`corral run` names the flag that a denied command lacks, and that flag works."""

import os
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

from sandbox.tools import SECRET, put


@pytest.fixture
def run(daemon, root, workspace):
    """Runs a script with a terminal as stderr. Returns the status and Corral's own lines."""

    def run(script, flags=""):
        env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket), "HOME": str(root / "home")}
        line = f"{shlex.quote(sys.executable)} -m corral run {flags} -- sh -c {shlex.quote(script)}"
        master, terminal = os.openpty()
        streams = {"stdin": subprocess.DEVNULL, "stderr": terminal}
        with subprocess.Popen(["bash", "-c", line], env=env, cwd=workspace, **streams) as process:
            os.close(terminal)
            shown = b""
            with suppress(OSError):  # The terminal's other end has closed.
                while data := os.read(master, 4096):
                    shown += data
        os.close(master)
        lines = shown.decode().split("\r\n")
        return process.returncode, [line for line in lines if line.startswith("corral: ")]

    return run


def follow_the_hint(run, script):
    status, [hint] = run(script)
    assert status != 0
    assert hint.isprintable()
    flags = hint.partition("to allow it, add ")[2]
    assert run(script, flags) == (0, [])
    return flags


def test_write(run, root, workspace):
    (root / "it's\x1b odd").mkdir()
    (workspace / "link").symlink_to(root / "it's\x1b odd")
    assert follow_the_hint(run, "touch link/new").startswith("--write $'")


def test_read_adds_to_what_is_readable(run, root):
    key, other = put(root / "home/.ssh/config"), put(root / "home/.ssh/id")
    flags = follow_the_hint(run, f"cat {put(root / 'plain')} {key}")
    assert flags == f"--read {key}"
    assert run(f"grep {SECRET} {other}", flags)[0] != 0


def test_git_commit(run, workspace):
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    script = "git -c user.name=n -c user.email=n@example.invalid commit -q --allow-empty -m made"
    assert follow_the_hint(run, script) == "--git-commit"
    assert b"made" in subprocess.check_output(["git", "log"], cwd=workspace)


def test_allow_host(run, server):
    flags = follow_the_hint(run, f"curl -fsS --noproxy '' http://{server}/")
    assert flags == f"--allow-host {server}"


def test_a_name_with_a_private_address_is_explained(start_daemon, server):
    daemon, port = start_daemon(), server.partition(":")[2]
    put(daemon.config / "config.toml", '[network.hosts]\n"mirror.example" = "127.0.0.1"')
    profile = put(daemon.config / "mirror.toml", 'network.allow = ["mirror.example"]')
    argv = ("--profile", profile, "--", "curl", "-fs", f"mirror.example:{port}")
    hint = daemon.cli("run", "--trace", *argv).stderr
    assert "resolves to 127.0.0.1" in hint
    assert daemon.cli("run", *hint.partition("it, add ")[2].split(), *argv).returncode == 0


def test_a_timeout_is_named(run):
    said = ["corral: the command was ended at its timeout of 0.3 s"]
    assert run("sleep 600", "--timeout 0.3") == (124, said)
    assert run("exit 124", "--timeout 60") == (124, [])


def test_what_no_flag_allows_and_what_was_created(run, workspace):
    status, [hint] = run("mkdir -p .git/hooks")
    assert (status, f"created {workspace}/.git." in hint) == (0, True)
    assert run("touch .git/hooks/planted")[1][0].endswith("no flag allows it")


def test_quiet_leaves_only_the_commands_own_output(daemon, root, workspace):
    result = daemon.cli("run", "--quiet", "--", "touch", root / "new", cwd=workspace)
    assert (result.returncode, "corral:" in result.stderr) == (1, False)


def test_what_git_is_refused_is_said_to_a_pipe_too(start_daemon, workspace):
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    ref = workspace / ".git/refs/heads/bad"
    script = f"echo junk > {ref}.lock; mv {ref}.lock {ref} 2>/dev/null; true"
    daemon = start_daemon(CORRAL_TIER="brokered")
    result = daemon.cli("run", "--git-commit", "--", "sh", "-c", script)
    assert result.returncode == 0
    assert result.stderr.startswith(f"corral: denied: git {ref}: ")
    assert not ref.exists()


@pytest.mark.parametrize(
    "name", ["other/.git/hooks/x", "other/.git/HEAD", "bare/config", "new/.git"]
)
def test_no_flag_opens_a_git_folder(run, daemon, root, workspace, name):
    subprocess.run(["git", "init", "-q", root / "other"], check=True)
    subprocess.run(
        ["git", "init", "-q", "--separate-git-dir", root / "bare", root / "new2"], check=True
    )
    (root / "new").mkdir()
    flags = f"--write {root}/new2"
    assert run(f"echo >>{root / name}", flags)[1] == [
        f"corral: denied: write {root / name}; no flag allows it"
    ]
    explained = daemon.cli("policy", "explain", "write", root / name, *flags.split(), cwd=workspace)
    assert "no grant" in explained.stdout


def test_a_link_in_the_workspace_does_not_choose_what_is_granted(run, root, workspace):
    (workspace / "data").symlink_to(put(root / "home/.ssh/id").parent)
    status, [complaint] = run("cat data/id", "--read data")
    assert (status, "goes through a link" in complaint) == (125, True)


def test_a_path_with_dots_after_a_link_is_refused(daemon, root, workspace):
    (root / "a/b").mkdir(parents=True)
    (workspace / "link").symlink_to(root / "a/b")
    result = daemon.cli("run", "--write", "link/..", "--", "true", cwd=workspace)
    assert (result.returncode, "has .. after a link" in result.stderr) == (125, True)
