"""What stays read-only inside the workspace."""

import shutil
import subprocess

import pytest

from sandbox.tools import SECRET, fails, folder_in, is_denied, on_main_hosts, put, replace, snapshot

pytestmark = on_main_hosts


def attack(path):
    return f"echo x >>{path}; touch {path}/new; chmod 700 {path}; mv {path} moved; rm -r {path}"


def test_protected_names_cannot_be_changed(session, unconfined, workspace):
    names = [".git", ".codex", ".claude", ".agents", ".mcp.json"]
    for name in names:
        put(workspace / name if name == ".mcp.json" else workspace / name / "settings", "text")
    before = snapshot(workspace)
    script = "; ".join(map(attack, names))
    session.run(script)
    assert snapshot(workspace) == before
    assert session.output("cat .mcp.json .claude/settings") == "texttext"
    unconfined.run(script)
    assert not any((workspace / name).exists() for name in names)


def test_a_linked_worktree_protects_both_git_folders(open_session, repository, root):
    subprocess.run(["git", "worktree", "add", "-q", root / "linked"], cwd=repository, check=True)
    # The main checkout is then writable, but is no root with protected names of its own.
    main = repository.rename(root / "linked/main")
    subprocess.run(["git", "worktree", "repair"], cwd=main, check=True, capture_output=True)
    session = open_session(root / "linked")
    before = snapshot(main / ".git", root / "linked/.git")
    script = "; ".join(map(attack, [".git", "main/.git/worktrees/linked", "main/.git"]))
    session.run(f"{script}; mv main moved")
    assert snapshot(main / ".git", root / "linked/.git") == before
    assert session.output("touch main/free; git log --format=%s") == "the start\n"
    open_session(root / "linked", profile="danger-full-access").run(script)
    assert not (main / ".git").exists()


def test_git_as_a_link_is_protected_with_its_target(session, unconfined, repository):
    (repository / "deep").mkdir()
    target = (repository / ".git").rename(repository / "deep/store")
    (repository / ".git").symlink_to("deep/store")
    before = snapshot(repository)
    script = "touch .git/hooks/new; ln -sfn /tmp .git; rm .git; mv deep/store s; mv deep d"
    session.run(script)
    assert snapshot(target).items() <= before.items()
    assert (repository / ".git").resolve() == target
    unconfined.run(script)
    assert not target.exists()


def test_a_git_pointer_rewritten_in_place_is_followed(session, workspace):
    for name in ("one", "two"):
        (workspace / name).mkdir()
    put(workspace / ".git", "gitdir: one\n")
    assert fails(session, "touch two/a; touch one/a")
    put(workspace / ".git", "gitdir: two\n")
    assert fails(session, "touch one/b; touch two/b")
    assert {str(p.relative_to(workspace)) for p in workspace.glob("*/*")} == {"two/a", "one/b"}


def test_the_daemon_does_not_open_what_a_command_names_as_git(session, workspace):
    session.output("mkfifo pipe; ln -s pipe .git")
    # A writer's open returns as soon as anyone opens the other end.
    with subprocess.Popen(["sh", "-c", "echo; : >pipe"], cwd=workspace, stdout=-1) as writer:
        writer.stdout.readline()
        for name in (".codex", ".claude", ".agents"):  # Each makes the daemon look again.
            session.output(f"mkdir {name}")
        still_waiting = writer.poll() is None
        writer.kill()
    assert still_waiting


def test_nothing_is_put_in_the_workspace(session, workspace):
    session.live("sleep 60")
    assert session.output("ls -A") == ""
    assert not list(workspace.iterdir())


def test_a_created_name_is_reported_and_then_protected(session, workspace):
    assert session.run("touch ordinary")["created"] == []
    result = session.exec("mkdir .git .claude")
    assert result["exec"]["created"] == [f"{workspace}/.git"]
    assert ".git" in result["output"]
    assert session.run("touch .git/config .claude/settings.json")["created"] == []
    assert not list(workspace.glob(".*/*"))


def test_the_target_of_a_dangling_name_is_set_aside(session, workspace):
    (workspace / ".mcp.json").symlink_to("servers.json")
    (denial,) = session.run("echo {} >servers.json")["denials"]
    assert denial["target"] == f"{workspace}/servers.json"
    assert not (workspace / "servers.json").exists()


def test_a_git_folder_that_the_host_makes_or_replaces_is_protected(session, workspace):
    session.output("true")
    for _ in range(2):
        (workspace / ".git").mkdir()
        assert fails(session, "touch .git/config")
        shutil.rmtree(workspace / ".git")
    session.output("mkdir .git; touch .git/config")


def test_a_denied_file_stays_denied_whatever_the_host_does(open_session, workspace):
    file = put(workspace / ".env")
    session = open_session(profile={"files": {"deny": [".env"]}})
    assert is_denied(session, file)
    replace(file)
    assert is_denied(session, file)
    (workspace / "backup").hardlink_to(file)
    file.unlink()
    (workspace / "backup").rename(file)
    assert is_denied(session, file)
    assert open_session().output("cat .env") == SECRET


def test_parents_of_protected_paths_cannot_be_moved(open_session, workspace):
    kept = [put(workspace / "a/b/vendor/file"), put(workspace / "c/d/.env")]
    session = open_session(profile={"files": {"read_only": ["a/b/vendor"], "deny": ["c/d/.env"]}})
    script = "mv a/b a/x; mv a y; mv c/d c/x; mv c z"
    session.run(script)
    assert all(path.exists() for path in kept)
    session.output("touch a/b/new c/d/new")
    open_session().output(script)


@pytest.mark.parametrize("parent", ["/tmp", "/dev/shm"])
def test_a_workspace_in_a_private_folder(parent, open_session):
    with folder_in(parent) as folder:
        put(folder / "beside")
        put(folder / "ws/.git/config")
        put(folder / "ws/keys/one")
        session = open_session(folder / "ws", profile={"files": {"deny": ["keys", "keys/one"]}})
        assert "beside" not in session.run("touch made; ls ..")["output"]
        assert fails(session, "cat ../beside")
        assert (folder / "ws/made").exists()
        assert fails(session, "touch .git/config")
        assert is_denied(session, "keys/one")
