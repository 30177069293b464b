"""File calls are under the profile, the approvals, the checkpoints and the audit log."""

import subprocess

import pytest

import corral


def denial_of(call, *arguments, **options):
    with pytest.raises(corral.FileDenied) as caught:
        call(*arguments, **options)
    denial = caught.value.denials[0]
    assert denial.target in str(caught.value)
    return denial.operation, denial.target, denial.grant


def test_denials_are_named_and_their_grants_work(open_sdk, sdk, workspace, home, outside):
    files, key = sdk.files, str(home / ".ssh/id")
    (outside / "old").write_text("old")
    (workspace / "out").symlink_to(outside)
    (workspace / "key").symlink_to(key)
    grant = {"files": {"write": [str(outside)]}}
    assert denial_of(files.write, "out/new", "x") == ("write", f"{outside}/new", grant)
    assert denial_of(files.mkdir, outside / "new") == ("write", f"{outside}/new", grant)
    assert denial_of(files.remove, "out/old") == ("write", f"{outside}/old", grant)
    assert denial_of(files.move, "out/old", "in") == ("write", f"{outside}/old", grant)
    assert denial_of(files.move, "key", "out/key") == ("write", f"{outside}/key", grant)
    assert denial_of(files.read, "key")[:2] == ("read", key)
    assert denial_of(files.list, home / ".ssh")[0] == "read"
    assert [path.name for path in outside.iterdir()] == ["old"]

    files.mkdir(outside)  # It exists.
    sdk.grant(grant)
    files.write("out/new", "x")
    assert open_sdk(profile="danger-full-access").files.read("key") == b"a fake key"
    for restriction in ({"profile": "read-only"}, {"restricted": True}):
        assert denial_of(open_sdk(**restriction).files.write, "new", "x")[0] == "write"


def test_what_is_protected_stays(open_sdk, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / "sub").mkdir()
    for name in (".mcp.json", "sub/a", "sub/secret"):
        (workspace / name).write_text("{}")
    secret = str(workspace / "sub/secret")
    files = open_sdk(profile={"extends": "workspace", "files": {"deny": [secret]}}).files
    for name in (".git/hooks/pre-commit", ".git/config", ".mcp.json"):
        denial_of(files.write, name, "x")
    denial_of(files.remove, ".git", recursive=True)
    assert denial_of(files.read, secret) == ("read", secret, None)
    assert denial_of(files.remove, "sub", recursive=True) == ("write", secret, None)
    assert denial_of(files.move, "sub", "other") == ("write", secret, None)
    assert (workspace / "sub/a").exists() and files.read(".git/HEAD").startswith(b"ref:")


def test_approvals(open_sdk, workspace, outside, home):
    asked, answers = [], ["denied", "approved", "approved_for_session", "approved"]

    def ask(request):
        asked.append((request.kind, request.paths))
        return answers.pop(0)

    files = open_sdk(approval="untrusted", on_approval=ask).files
    with pytest.raises(corral.FileDenied, match="rejected by user"):
        files.write(outside / "f", "x")
    assert not (outside / "f").exists()
    files.write(outside / "f", "x")
    files.write("f", "once")
    files.write("f", "twice")
    assert files.read(home / ".ssh/id") == b"a fake key" and files.read("f") == b"twice"
    assert asked == [
        *[("grant", [f"{outside}/f"])] * 2,
        ("patch", [f"{workspace}/f"]),
        ("retry", [f"{home}/.ssh/id"]),
    ]


def test_a_link_that_changes_during_the_approval(open_sdk, workspace):
    def ask(request):
        (workspace / "sub").symlink_to(".")
        return "approved"

    with pytest.raises(OSError, match="changed during the approval"):
        open_sdk(approval="untrusted", on_approval=ask).files.write("sub/f", "x")
    assert not (workspace / "f").exists()


def test_a_cancel_withdraws_the_question(open_session, client, workspace):
    session = open_session(approval="untrusted")
    id = session.send("file.write", path="f", data=b"x", call_id="write")
    request, _, _ = client.request()
    session.call("tool.cancel", call_id="write")
    client.reply(request, {"decision": "approved"})
    with pytest.raises(Exception, match="aborted"):
        client.answer(id)
    assert not (workspace / "f").exists()


def test_changes_are_on_record_and_can_be_undone(daemon, sdk, workspace):
    (workspace / "old").write_text("old")
    start = sdk.checkpoint()
    sdk.files.write("old", "edited")
    sdk.files.move("old", "new")
    sdk.files.read("new")
    sdk.files.remove("new")
    summaries = [each.summary.split()[0] for each in sdk.checkpoints()[1:]]
    assert summaries == ["file.write", "file.move", "file.remove"]
    sdk.restore(start)
    assert (workspace / "old").read_text() == "old"

    records = daemon.records(session=sdk.id, type="file")
    assert [(record["operation"], record["paths"][-1]) for record in records] == [
        ("write", f"{workspace}/old"),
        *((operation, f"{workspace}/new") for operation in ("move", "read", "remove")),
    ]
    assert f"{workspace}/new" in daemon.cli("audit", "summary", "--session", sdk.id).stdout


def test_nothing_is_written_unrecorded(start_daemon, workspace):
    daemon = start_daemon()
    session = daemon.session()
    daemon.records()
    (daemon.state / "audit.jsonl").unlink()
    (daemon.state / "audit.jsonl").mkdir()
    with pytest.raises(Exception, match="audit_failed"):
        session.call("file.write", path="f", data=b"x")
    assert not (workspace / "f").exists()


def test_the_file_server_is_closed_to_commands(sdk):
    def server():
        return sdk.files.read_text("/proc/self/stat").split()[0]

    pid = server()
    assert sdk.run(["sh", "-c", f"true <>/proc/{pid}/mem"]).exit_code != 0
    assert server() == pid
    assert sdk.run(["sh", "-c", "true <>/proc/$$/mem"]).exit_code == 0


def test_secrets_and_protected_names_at_any_depth(sdk, workspace):
    secret = "ghp_" + "a1B2" * 9
    (workspace / "app").mkdir()
    (workspace / "app/.env").write_text(f"TOKEN={secret}\n")
    seen = sdk.files.read_text("app/.env")
    assert secret not in seen and seen == sdk.exec("cat app/.env").output
    assert denial_of(sdk.files.write, "app/.env", seen)[1] == f"{workspace}/app/.env"
    denial_of(sdk.files.move, "app/.env", "plain")
    denial_of(sdk.files.move, "app", "other")

    denial_of(sdk.files.write, "app/.vscode/tasks.json", "{}")
    sdk.files.write("draft/tasks.json", "{}")
    denial_of(sdk.files.move, "draft", ".vscode")
    tmp = sdk.exec("mkdir -p $TMPDIR/tree/.vscode; echo $TMPDIR").output.strip()
    sdk.files.write(f"{tmp}/tree/.vscode/tasks.json", "{}")
    sdk.files.move(f"{tmp}/tree", "tree")
    assert not list(workspace.rglob(".vscode/tasks.json"))
    assert secret in (workspace / "app/.env").read_text()
