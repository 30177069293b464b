"""Read, Write and Edit."""

import json
import os

import pytest

from harness import NO_USER_NAMESPACES
from patch.helpers import contents, fill

NAMES = {"Read", "Write", "Edit"}


def listed(session, format):
    menu = session.call("step.open", format=format)["tools"]
    return NAMES & {entry.get("function", entry).get("name") for entry in menu}


def edit(session, path, old, new, **more):
    return session.tool("Edit", {"file_path": path, "old_string": old, "new_string": new, **more})


def test_which_menus_have_them(open_session):
    session = open_session()
    assert listed(session, "anthropic") == listed(session, "mcp") == NAMES
    assert not listed(session, "responses") and not listed(session, "chat")
    unlisted = session.tool("Read", {"file_path": "a"}, step=session.call("step.open")["step"])
    assert unlisted["output"] == "unsupported call: Read"
    session.call("session.update", provider={"file_tools": True})
    assert listed(session, "chat") == NAMES
    for off in (
        {"provider": {"file_tools": False}},
        {"provider": {}, "features": {"apply_patch": False}},
        {"features": {}, "allowed_tools": ["exec_command", "apply_patch"]},
    ):
        session.call("session.update", **off)
        assert not listed(session, "anthropic")


def test_a_programs_own_tool_keeps_its_name(open_session, client):
    session = open_session(dynamic_tools=[{"name": "Read"}], strict_collisions=True)
    client.handlers["tool.invoke"] = lambda _: {"output": "mine"}
    assert listed(session, "responses") == {"Read"}
    assert session.tool("Read", {})["output"] == "mine"


def test_read(session, workspace):
    long = "".join(f"{n:0100}\n" for n in range(1, 30_001))
    files = {"a": "\ufeffx\r\ny", "empty": "", "bin": b"\0\1", "long": long, "wide": "z" * 9000}
    fill(workspace, files | {"utf16": "é\n".encode("utf-16")})

    def read(path, **more):
        return session.tool("Read", {"file_path": path, **more})["output"]

    assert read(str(workspace / "a")) == "     1\tx\n     2\ty"
    assert read("utf16") == "     1\té"
    assert read("long", offset=25_000, limit=1).split("\n") == [
        f" 25000\t{25_000:0100}",
        "(There is more. Read on with offset=25001.)",
    ]
    assert len(read("long")) < 70_000 and read("wide").endswith("z… (line cut)")
    assert read("a", offset=3) == "The file has only 2 lines."
    for path, why in {"empty": "empty", "bin": "binary", ".": "directory", "no": "No such"}.items():
        assert why in read(path)


def test_write_and_edit_are_patches(session, daemon, workspace):
    result = session.tool("Write", {"file_path": "d/f", "content": "a\nb"}, call_id="first-write")
    assert result["output"] == "File created successfully at: d/f"
    (workspace / "d/f").chmod(0o755)
    (workspace / "link").symlink_to("d/f")
    result = session.tool("Write", {"file_path": "link", "content": "a\nc"})
    assert result["patch"]["changes"][0]["kind"] == "update"
    assert edit(session, "d/f", "c", "\\1 $&")["status"] == "completed"
    assert edit(session, "new", "", "n")["status"] == "completed"
    assert contents(workspace) == {"d/f": b"a\n\\1 $&", "link": "d/f", "new": b"n"}
    assert (workspace / "d/f").stat().st_mode & 0o777 == 0o755
    assert b"+\\1 $&" in session.call("patch.diff")["diff"]
    assert daemon.records(type="patch", call_id="first-write")


def test_a_tilde_is_the_home(daemon, open_session):
    project = daemon.home / "tilde-project"
    project.mkdir()
    session = open_session(cwd=str(project))
    path = "~/tilde-project/f"
    session.tool("Write", {"file_path": path, "content": "a"})
    edit(session, path, "a", "b")
    assert session.tool("Read", {"file_path": path})["output"] == "     1\tb"
    assert str(project / "f") in session.tool("view_image", {"path": path})["output"]
    for outside in ("~", "~/tilde-file"):
        assert session.tool("Write", {"file_path": outside, "content": ""})["status"] != "completed"
    assert contents(project) == {"f": b"b"} and not (daemon.home / "tilde-file").exists()


def test_exact_replacement(session, workspace):
    cases = [
        (b"\xef\xbb\xbfa\r\nb\r\n\xff", "a\nb", "c\nd\ne", b"\xef\xbb\xbfc\r\nd\r\ne\r\n\xff"),
        (b"a\r\nb\nc\r\nd", "\nb\nc", "", b"a\r\nd"),
        (b"a\r\nb", "b", "c\nd", b"a\r\nc\r\nd"),
        (b"a\r\nb\n", "b", "c\nd", b"a\r\nc\nd\n"),
        (b"a\r\n", "a\r\n", "a\n", b"a\n"),
        (b"a\r\nb\r\n", "a\nb", "a\r\nc", b"a\r\nc\r\n"),
        (b"a\rb\r", "a\nb", "c\nd", b"c\rd\r"),
        (b"\xef\xbb\xbf", "", "a", b"\xef\xbb\xbfa"),
        (b"x\nx\n", "x", "y", "Found 2 matches"),
        (b"aaa", "aa", "b", "Found 2 matches"),
        (b"\tif a:\n", "  if a:", "b", "1|\tif a:"),
        (b"a", "", "b", "exists"),
        (b"a", "a", "a", "the same"),
    ]
    for before, old, new, after in cases:
        fill(workspace, {"f": before})
        result = edit(session, "f", old, new)
        if isinstance(after, str):
            assert result["status"] == "failed" and after in result["output"]
            after = before
        assert contents(workspace) == {"f": after}
    fill(workspace, {"f": "x\r\nx x\r\n"})
    edit(session, "f", "x", "y\n", replace_all=True)
    assert contents(workspace) == {"f": b"y\r\n\r\ny\r\n y\r\n\r\n"}


@pytest.mark.parametrize("tier", ["namespaces", "brokered"])
def test_the_sandbox_holds(shared_daemons, workspace, root, tier):
    daemon = shared_daemons(NO_USER_NAMESPACES if tier == "brokered" else ())
    fill(root, {"out": "old", "ws/closed": "secret"})
    (workspace / "link").symlink_to(root / "out")
    session = daemon.session(cwd=str(workspace), profile={"files": {"deny": ["closed"]}})
    for result in (
        session.tool("Write", {"file_path": "link", "content": "new"}),
        edit(session, "../out", "old", "new"),
        session.tool("Read", {"file_path": "closed"}),
    ):
        assert result["status"] == "rejected" and "Sandbox denied" in result["output"]
    assert (root / "out").read_text() == "old"

    asked = []
    session.call("session.update", approval="on-request")
    answer = {"decision": "approved"}
    session.client.handlers["approval.request"] = lambda request: asked.append(request) or answer
    session.tool("Write", {"file_path": "link", "content": "new"})
    assert asked[0]["patch"][1:4] == ["*** Delete File: link", "*** Add File: link", "+new"]
    assert (root / "out").read_text() == "new"
    session.call("session.update", profile="danger-full-access")
    assert session.tool("Read", {"file_path": "closed"})["output"] == "     1\tsecret"
    session.client.close()


def test_a_hook_for_patches_guards_them(start_daemon, workspace):
    daemon = start_daemon()
    moved = {"permissionDecision": "allow", "updatedInput": {"file_path": "moved"}}
    answer = json.dumps({"hookSpecificOutput": {"hookEventName": "PreToolUse", **moved}})
    script = f"grep -q 'File: vault/' && {{ echo no >&2; exit 2; }}; echo '{answer}'"
    group = {"matcher": "apply_patch", "hooks": [{"type": "command", "command": script}]}
    fill(daemon.config, {"hooks.json": json.dumps({"hooks": {"PreToolUse": [group]}})})
    session = daemon.session()
    from_home = f"~/{os.path.relpath(workspace, daemon.home)}/vault/x"
    for path in ("vault/x", f"{workspace}/vault/x", "a/../vault/x", from_home):
        assert session.tool("Write", {"file_path": path, "content": "x"})["status"] == "blocked"
        assert edit(session, path, "a", "b")["status"] == "blocked"
    session.tool("Write", {"file_path": "fine", "content": "x"})
    assert contents(workspace) == {"moved": b"x"}


def test_a_read_outside_the_profile_names_its_grant_or_asks(daemon, open_session, client):
    fill(daemon.home, {"notes.txt": "mine"})
    arguments = {"file_path": str(daemon.home / "notes.txt")}
    assert (
        'It needs the grant {"files": {"read"' in open_session().tool("Read", arguments)["output"]
    )
    client.handlers["approval.request"] = lambda _: {"decision": "approved"}
    assert open_session(approval="on-request").tool("Read", arguments)["output"] == "     1\tmine"
    (daemon.home / "notes.txt").unlink()
