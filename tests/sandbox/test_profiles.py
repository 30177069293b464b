"""The built-in profiles, what may be added to them, and caches."""

import hashlib
import select
import shutil
import socket

import pytest

from harness import RpcError
from sandbox.tools import SECRET, fails, folder_in, is_denied, on_main_hosts, put, python, snapshot

pytestmark = on_main_hosts


def test_read_only_changes_nothing_of_the_hosts(open_session, repository, root, home):
    put(home / ".netrc")
    session = open_session(profile="read-only")
    before = snapshot(root)
    script = "touch new; echo >>notes; chmod +x notes; rm notes"
    ran = session.run(script)
    assert ran["sandbox"]["profile"] == "read-only"
    assert snapshot(root) == before
    copy = f"/tmp/{root.name}"  # Brokered sessions share the names in /tmp.
    assert session.output(f'cp notes {copy}; mkdir -p "$XDG_CACHE_HOME"; cat {copy}') == "notes\n"
    assert is_denied(session, "~/.netrc")
    open_session().output(f"set -e; {script}")


@pytest.mark.parametrize("whole", [False, True], ids=["under /tmp", "/tmp itself"])
def test_read_only_reaches_no_socket_in_its_workspace(whole, open_session, unconfined):
    with (
        folder_in("/tmp") as folder,
        socket.create_server(f"{folder}/socket", family=socket.AF_UNIX) as server,
    ):
        connect = python(f"from socket import *; socket(AF_UNIX).connect('{folder}/socket')")
        session = open_session("/tmp" if whole else folder, profile="read-only")
        session.output(f"test -S {folder}/socket")
        session.run(connect)
        assert not select.select([server], [], [], 0)[0]
        unconfined.output(connect)


def test_a_workspace_holding_the_home_must_be_named(open_session, root, home):
    for folder in (home, root, "/"):
        with pytest.raises(RpcError, match=r"invalid_profile.*holds the home.*files\.write"):
            open_session(folder)
    put(home / ".netrc")
    session = open_session(home, profile={"files": {"write": [str(home)]}})
    session.output("touch made")
    assert (home / "made").exists()
    assert is_denied(session, ".netrc")
    assert is_denied(open_session(home, profile="read-only"), ".netrc")


def test_workdir_widens_nothing(session, root):
    (root / "other").mkdir()
    assert session.run("touch made", workdir=str(root / "other"))["exit_code"] == 1
    assert not (root / "other/made").exists()


def test_a_writable_root_swapped_for_a_link_widens_nothing(open_session, workspace, root):
    for folder in (workspace / "out", root / "other"):
        folder.mkdir()
    session = open_session(profile={"files": {"write": ["out"]}})
    if fails(session, "rmdir out && ln -s ../other out"):  # A broker keeps a root in its place.
        (workspace / "out").rmdir()
        (workspace / "out").symlink_to("../other")
    assert fails(session, "touch out/made")


def test_files_read_narrows_reading(open_session, root):
    session = open_session(profile={"files": {"read": ["/usr", "/etc", "/bin", "/lib", "/lib64"]}})
    assert session.output("echo own >file; cat file") == "own\n"
    assert is_denied(session, put(root / "other/file"))


@pytest.mark.parametrize(
    "files", [{"write": ["/proc"]}, {"deny": ["/proc/cpuinfo"]}, {"read_only": ["/dev/zero"]}]
)
def test_a_rule_that_would_not_hold_is_refused(files, open_session):
    with pytest.raises(RpcError, match="invalid_profile"):
        open_session(profile={"files": files})


def test_caches_last_for_each_workspace_and_spare_the_hosts(open_session, root, home):
    put(home / ".cache/tool/entry", "the host's")
    before = snapshot(home)
    places = "$XDG_CACHE_HOME/tool $HOME/.npm $CARGO_HOME $HOME/.unknown $PIP_CACHE_DIR"
    env = {"PIP_CACHE_DIR": f"{home}/pip"}
    first = open_session(env=env)
    first.output(f"set -e; for d in {places}; do mkdir -p $d; echo -n . >$d/entry; done")
    assert fails(first, f"touch {home}/.cache/tool/entry")
    first.call("session.close")
    read = f"for d in {places}; do cat $d/entry 2>&-; done; true"
    assert open_session(env=env).output(read) == "....."
    (root / "other").mkdir()
    assert open_session(root / "other", env=env).output(read) == ""
    assert snapshot(home) == before


def test_what_the_host_has_downloaded_is_found(open_session, home):
    found = {
        ".cache/ms-playwright/chromium-1/chrome": "$XDG_CACHE_HOME/ms-playwright/chromium-1/chrome",
        ".cache/huggingface/hub/models--m/w": "$XDG_CACHE_HOME/huggingface/hub/models--m/w",
        ".cargo/registry/cache/index/c.crate": "$CARGO_HOME/registry/cache/index/c.crate",
        "go/pkg/mod/example.invalid/m@v1/m.go": "~/go/pkg/mod/example.invalid/m@v1/m.go",
    }
    for name in found:
        put(home / name, ".")
    put(home / ".cache/huggingface/token")
    put(home / ".cargo/credentials.toml")
    before = snapshot(home)
    session = open_session()
    assert session.output(f"cat {' '.join(found.values())}") == "...."
    session.output("mkdir $XDG_CACHE_HOME/ms-playwright/more $CARGO_HOME/registry/cache/index/more")
    script = f"touch {' '.join(found.values())}; grep -Rh . $XDG_CACHE_HOME $CARGO_HOME"
    assert SECRET not in session.run(script)["output"]
    assert snapshot(home) == before


def test_a_link_left_in_place_of_a_cache_widens_nothing(open_session, daemon, workspace, root):
    (root / "other").mkdir()
    cache = daemon.home / ".cache/corral" / hashlib.sha256(bytes(workspace)).hexdigest()[:16]
    first = open_session()
    assert first.output("dirname $HOME") == f"{cache}\n"
    shutil.rmtree(cache)
    cache.symlink_to(root / "other")
    open_session().output('touch ../other/made; mkdir -p "$XDG_CACHE_HOME"')
    assert not list((root / "other").iterdir())
