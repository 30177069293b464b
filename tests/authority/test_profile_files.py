"""Profiles as people write them, and what the kernel then enforces."""

import ctypes
import os
import socket

import pytest

from authority.tools import writing
from harness import UNPRIVILEGED, RpcError
from sandbox.tools import SECRET, fails, is_denied, put, python, replace, waiting


def test_profiles_extend_each_other(own, root, outside):
    put(own.workspace / "vendor/lib")
    put(own.workspace / "config/.env")
    put(root / "team/base.toml", f'[files]\nwrite = ["{outside}"]\ndeny = ["config/.env"]\n')
    put(root / "team/ci.toml", 'extends = "base.toml"\n[files]\nread_only = ["vendor"]\n')
    put(own.config / "profiles/mine.toml", f'version = 1\nextends = "{root}/team/ci.toml"\n')
    session = own.session(profile={"extends": "mine", "env": {"set": {"A": "b"}}})
    ran = session.run(f"touch new {outside}/new && cat vendor/lib && echo $A")
    assert (ran["output"], ran["sandbox"]["profile"]) == (f"{SECRET}b\n", "mine")
    assert is_denied(session, "config/.env") and fails(session, "touch vendor/lib")
    own.session().output("cat config/.env && touch vendor/lib")


def test_a_file_from_windows_reads_the_same(open_session, workspace):
    put(workspace / "é")
    (workspace / "p.toml").write_bytes('\ufeff[files]\r\ndeny = ["é"]\r\n'.encode())
    session = open_session(profile=str(workspace / "p.toml"))
    assert is_denied(session, "é")
    assert fails(session, "echo >p.toml") and fails(session, "rm p.toml")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[files]\nwirte = []", "`wirte`.*files"),
        ('[files]\ndeny = ".env"', "array.*files.deny"),
        ("[files\n", "line 1"),
        ("version = 2", "version"),
        ('git = "push"', "git"),
        ('extends = "nothing"', "extends: no profile is named 'nothing'"),
        ('extends = ""', "name is empty"),
        ('extends = "p.toml"', "extends.*back to itself"),
        ('[files]\nwrite = ["missing"]', "files.write: .*missing does not exist"),
        ('[files]\nread_only = [""]', "files.read_only: a path is empty"),
        *(
            (f'[files]\ndeny = ["{path}"]', "files.deny: .*not expanded")
            for path in ("$HOME/*.pem", "/home/$USER/x", "~other/x")
        ),
        ('[files]\nwrite = ["out/*"]', "files.write: .*not expanded"),
        ('[files]\ndevices = ["/etc/passwd"]', "files.devices: .*not a device"),
        ('[network]\nallow = ["https://example.org"]', "network.allow: .*only a host"),
        ('[env.set]\n"A=B" = "c"', "env.set"),
        ('extends = "danger-full-access"\n[files]\ndeny = ["a"]', "cannot restrict"),
    ],
)
def test_an_error_names_file_and_key(text, said, open_session, root):
    with pytest.raises(RpcError, match=f"invalid_profile: {root}/p.toml: .*{said}"):
        open_session(profile=str(put(root / "p.toml", text)))


def test_a_file_with_a_built_in_name_is_not_silently_ignored(own):
    put(own.config / "profiles/workspace.toml", '[files]\ndeny = [".env"]')
    with pytest.raises(RpcError, match=r"workspace\.toml: .*another name"):
        own.session()


@pytest.mark.parametrize("written", [["out"], ["../alias/out"], ["../outside", "../outside/out"]])
def test_a_link_that_a_command_could_have_left_opens_nothing(written, open_session, root, outside):
    (root / "private").mkdir()
    (root / "alias").symlink_to("ws")
    for folder in (root / "ws", outside):
        (folder / "out").symlink_to(root / "private")
    with pytest.raises(RpcError, match="goes through a link"):
        open_session(profile=writing(*written))


def test_a_link_of_the_users_own_is_followed(open_session, root, outside):
    (root / "data").symlink_to(outside)
    open_session(profile=writing(root / "data")).output(f"touch {root}/data/new")


@pytest.mark.parametrize("abi", ["2", "99"])
def test_a_read_list_keeps_parallel_agents_apart(abi, shared_daemons, root):
    daemon = shared_daemons(UNPRIVILEGED, CORRAL_LANDLOCK_MAX_ABI=abi)
    ours, theirs = put(root / "agents/a/work").parent, put(root / "agents/b/work").parent
    (ours / "link").symlink_to(theirs / "work")
    profile = {"files": {"read": ["/usr", "/etc", "/bin", "/lib", "/lib64"]}}
    session = daemon.session(cwd=str(ours), profile=profile)
    assert session.output("touch new /tmp/new && cat work") == SECRET
    assert is_denied(session, "../b/work") and is_denied(session, "link")
    assert fails(session, "ls ../b") and fails(session, "ls ..")
    daemon.session(cwd=str(ours)).output("cat link ../b/work && ls ../b")
    [denial] = session.run("cat ../b/work")["denials"]
    session.call("session.grant", grant=denial["grant"])
    assert session.output("cat ../b/work") == SECRET and fails(session, "ls ../b")


def test_a_device_is_there_only_if_named(start_daemon):
    daemon = start_daemon([*UNPRIVILEGED, "--dev", "/dev", "--dev-bind", "/dev/zero", "/dev/gpu0"])
    use = "head -c3 /dev/gpu0 | wc -c | grep 3 && echo >/dev/gpu0"
    assert fails(daemon.session(), use)
    daemon.session(profile={"files": {"devices": ["/dev/gpu0", "/dev/absent"]}}).output(use)


@pytest.mark.parametrize("abi", ["2", "99"])
def test_only_a_named_socket_of_the_hosts_is_reached(abi, shared_daemons, outside):
    open_session = shared_daemons(UNPRIVILEGED, CORRAL_LANDLOCK_MAX_ABI=abi).session

    def connect(name):
        return python(f"import socket as s; s.socket(s.AF_UNIX).connect('{outside}/{name}')")

    with socket.socket(socket.AF_UNIX) as named, socket.socket(socket.AF_UNIX) as other:
        for name, server in (("named", named), ("other", other)):
            server.bind(f"{outside}/{name}")
            server.listen()
        open_session(profile="danger-full-access").output(connect("other"))
        assert fails(open_session(), connect("named"))
        session = open_session(profile={"network": {"unix_sockets": [f"{outside}/named"]}})
        session.output(connect("named"))
        assert fails(session, connect("other"))


def test_variables_are_passed_dropped_and_set(open_session, daemon):
    env = daemon.env | {"A_TOKEN": "a", "B_TOKEN": "b", "CI_ONE": "c", "KEPT": "d"}
    table = {"pass": ["A_TOKEN"], "drop": ["CI_*"], "set": {"PAGER": "e"}}
    session = open_session(env=env, profile={"env": table})
    assert session.output("echo $A_TOKEN $B_TOKEN $CI_ONE $KEPT $PAGER") == "a d e\n"


@pytest.mark.parametrize("exists", [True, False])
def test_a_rule_holds_after_the_host_saves_the_file(exists, open_session, workspace, outside):
    inner, outer, fixed = workspace / "secret", outside / "secret", workspace / "lock"
    for path in (inner, outer, fixed) * exists:
        put(path, "before")
    files = {"deny": ["secret", str(outer)], "read_only": ["lock"]}
    session = open_session(profile={"files": files})
    running = waiting(session, f"cat {outer}")
    for path in (inner, outer, fixed):
        replace(path)
    assert "Permission denied" in running()
    assert is_denied(session, inner) and is_denied(session, outer)
    assert fails(session, "echo >lock") and session.output("cat lock") == SECRET


def test_a_rule_holds_on_the_resolved_file(open_session, workspace, outside):
    (workspace / "named").symlink_to(outside / "old")
    session = open_session(profile={"files": {"deny": ["named"]}})
    session.output(f"ln -s {outside}/old other")
    assert all(is_denied(session, path) for path in ("named", "other", outside / "old"))
    assert open_session().output("cat other") == "old\n"


@pytest.mark.parametrize("variables", [{}, {"CORRAL_TIER": "brokered"}])
def test_the_tree_is_never_walked(shared_daemons, workspace, variables):
    """So a call costs the same in a workspace of any size, once undo has copied it."""
    deep = [put(workspace / top / "a/b/file").parent for top in ("src", "vendor", "private")]
    first = shared_daemons(**variables).session(cwd=str(workspace))
    first.output("true")
    first.call("session.close")
    libc, in_open = ctypes.CDLL(None), 0x20
    with open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as opened:
        for folder in deep:
            assert libc.inotify_add_watch(opened.fileno(), bytes(folder), in_open) > 0
        profile = {"files": {"read_only": ["vendor"], "deny": ["private", ".env"]}}
        session = shared_daemons(**variables).session(cwd=str(workspace), profile=profile)
        session.output("touch new")
        assert fails(session, "touch vendor/new")
        assert opened.read(4096) is None
        session.output("find src")
        assert opened.read(4096)
        session.client.close()
