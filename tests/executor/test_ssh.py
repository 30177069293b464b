"""A remote environment as its user has it: through a daemon, ssh and a real sshd."""

import base64
import fcntl
import re

import pytest

from conftest import scratch_folder
from executor.sshd import Sshd
from harness import RpcError, until

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def sshd():
    with scratch_folder() as folder:
        sshd = Sshd(folder)
        yield sshd
        sshd.stop()
        assert "Traceback" not in (sshd.home / ".local/state/corral/daemon.log").read_text()


def open_there(daemon, sshd, *, via=None, client=None, **settings):
    far = {"id": "far", "via": via or sshd.via(), "env": {"GIVEN": "given"}}
    return daemon.session(client, cwd=str(sshd.there), environments=[far], **settings)


@pytest.fixture(scope="module")
def there(shared_daemons, sshd):
    daemon, folder = shared_daemons(), sshd.root / "near"
    folder.mkdir()
    (folder / "base.toml").write_text('[files]\ndeny = ["~/closed"]\n')
    (folder / "remote.toml").write_text(
        'extends = "base.toml"\n[env]\npass = ["NAMED"]\n'
        '[[credentials]]\nenv = "API_KEY"\nhosts = ["api.example.org"]\n'
    )
    (sshd.home / "closed").write_text("closed")
    variables = {"NAMED": "named", "UNNAMED": "unnamed", "API_KEY": "0123456789abcdefghij"}
    session = open_there(
        daemon,
        sshd,
        profile=str(folder / "remote.toml"),
        env=daemon.env | variables,
        approval="on-request",
    )
    yield session
    session.call("session.close")


def is_held(path):
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


def hold(session, sshd, name, **params):
    """A call whose processes resist SIGTERM, and hold a lock for as long as they live."""
    script = f"echo run >>{name}.runs; trap '' TERM; setsid flock {name} sleep 999 & wait"
    call = session.begin("exec_command", {"cmd": script, "yield_time_ms": 30_000}, **params)
    until(lambda: (sshd.files / name).exists() and is_held(sshd.files / name))
    return call


def test_a_command_runs_there_with_only_the_named_variables(there, sshd):
    assert not sshd.there.exists()
    ran = there.run('echo "$PWD $HOME $FAR $GIVEN $NAMED [$UNNAMED] ${#API_KEY} $API_KEY"')
    *words, key = ran["output"].split()
    assert words.pop(1).startswith(f"{sshd.home}/")  # The workspace's mirror of that home.
    assert words == [str(sshd.there), "there", "given", "named", "[]", "20"]
    assert key != "0123456789abcdefghij"
    assert ran["sandbox"]["profile"] == "remote" and "files" in ran["sandbox"]["enforced"]


def test_a_profile_from_here_is_enforced_and_explained_there(there, sshd):
    [denial] = there.run("cat ~/closed")["denials"]
    assert (denial["target"], denial["grant"]) == (f"{sshd.home}/closed", None)
    explained = there.call("policy.explain", operation="read", target="~/closed")
    assert not explained["allowed"] and "base.toml" in explained["origin"]
    assert there.call("policy.show")["workspace"] == str(sshd.there)


def test_patches_images_and_checkpoints(there, sshd):
    mark = there.call("checkpoint.create")["checkpoint"]
    patch = "*** Begin Patch\n*** Add File: a.txt\n+one\n*** End Patch"
    assert (
        there.call("tool.call", call_id="p", name="apply_patch", input=patch)["status"]
        == "completed"
    )
    ran = there.run(r"echo two >>a.txt; touch $'\xff'")
    assert {change["kind"] for change in ran["changes"]} == {"update", "add"}
    assert (sshd.files / "a.txt").read_text() == "one\ntwo\n"
    assert b"+one" in there.call("patch.diff", mark=0)["diff"]
    assert b"+two" in there.call("checkpoint.diff", since=mark)["diff"]
    assert there.call("checkpoint.restore", checkpoint=mark)["restored_count"] == 2
    assert not (sshd.files / "a.txt").exists()

    (sshd.files / "dot.png").write_bytes(PNG)
    assert there.tool("view_image", {"path": "dot.png"})["status"] == "completed"
    assert "No such file" in there.tool("view_image", {"path": "absent.png"})["output"]


def test_a_program_runs_commands_and_uses_files(there, sshd):
    data = bytes(range(256)) * 12_000
    ran = there.call("process.run", argv=["sh", "-c", "cat; echo log >&2"], input=data)
    assert (ran["stdout"], ran["stderr"]) == (data, b"log\n")
    there.call("file.write", path="made/a", data=data)
    there.call("file.move", path="made/a", to="made/b")
    assert (sshd.files / "made/b").read_bytes() == data
    assert there.call("file.read", path="made/b", offset=1, max_bytes=2)["data"] == b"\1\2"
    assert [entry["name"] for entry in there.call("file.list", path="made")["entries"]] == ["b"]
    there.call("file.remove", path="made", recursive=True)
    for path, code in (("made", "not_found"), (f"{sshd.home}/closed", "denied")):
        with pytest.raises(RpcError, match=code):
            there.call("file.read", path=path)


def test_what_a_command_plants_is_set_aside_there(there, sshd):
    ran = there.run("mkdir .vscode && echo '{}' >.vscode/tasks.json")
    assert ran["denials"] and ran["notices"]
    assert not (sshd.files / ".vscode/tasks.json").exists()


def test_apply_patch_is_on_a_scripts_path(there, sshd):
    patch = "*** Begin Patch\\n*** Add File: scripted\\n+one\\n*** End Patch\\n"
    there.output(f"printf '{patch}' | apply_patch")
    assert (sshd.files / "scripted").read_text() == "one\n"


def test_a_terminal_can_be_driven_watched_and_taken_over(there, shared_daemons):
    ran = there.run("PS1='> ' sh", tty=True, wait_for="> $")
    id = ran["process_id"]
    assert "42" in there.write(id, "echo $((6 * 7))\n", wait_for="^42", screen=True)["output"]
    person = shared_daemons().connect()
    person.send("terminal.take", process_id=id)
    until(lambda: "taken over" in there.write(id, "", quiet_ms=1)["output"])
    person.call("terminal.resize", process_id=id, rows=9, cols=40)
    person.call("terminal.type", process_id=id, data=b"stty size\n")
    until(lambda: "9 40" in "".join(person.call("terminal.watch", process_id=id)["lines"]))
    person.close()
    until(lambda: there.call("process.screen", process_id=id)["rows"] == 24)
    assert there.write(id, "exit 3\n", yield_time_ms=30_000)["exec"]["exit_code"] == 3


@pytest.mark.parametrize("count", [9_000, 900_000])
def test_the_whole_of_a_long_output_can_be_read_there(there, count):
    shown = there.output(f"seq {count}", max_output_tokens=100)
    [path] = re.findall(r"/tmp/\S+\.log", shown)
    assert there.output(f"seq {count} | cmp - {path} && echo same") == "same\n"


def test_a_stream_loses_nothing(there):
    id = there.start("head", "-c", "20000000", "/dev/zero", stream=True)
    there.client.event("exec.end", process_id=id)
    parts = [e for e in there.client.events if e["type"] == "exec.output" and e["process_id"] == id]
    assert sum(len(part["data"]) for part in parts) == 20_000_000


def test_a_connection_waits_for_an_approval_here(there):
    call = there.begin("exec_command", {"cmd": "curl -sf http://unlisted.invalid:81/"})
    id, _, request = there.client.request()
    assert request["grant"] == {"network": {"allow": ["unlisted.invalid:81"]}}
    assert "far@127.0.0.1" in request["summary"]
    there.client.reply(id, {"decision": "denied"})
    assert there.client.answer(call)["exec"]["denials"][0]["target"] == "unlisted.invalid:81"


def test_a_cancel_answers_after_teardown(there, sshd):
    call = hold(there, sshd, "cancelled", call_id="held")
    there.call("tool.cancel", call_id="held")
    assert not is_held(sshd.files / "cancelled")
    assert there.client.answer(call)["status"] == "aborted"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [("kill", "exited with code 255"), ("suspend", "was silent for 3 seconds")],
)
def test_a_failed_link_ends_its_processes_and_is_made_again(shared_daemons, sshd, failure, cause):
    before = sshd.process.children()
    session = open_there(shared_daemons(CORRAL_REMOTE_SECONDS="3"), sshd)
    call = hold(session, sshd, failure)
    [monitor] = [each for each in sshd.process.children() if each not in before]
    [carrier] = monitor.children()
    getattr(carrier, failure)()
    try:
        result = session.client.answer(call)
        assert result["status"] == "failed" and cause in result["output"]
        until(lambda: not is_held(sshd.files / failure))
    finally:
        if failure == "suspend":
            carrier.resume()
    assert session.output(f"cat {failure}.runs") == "run\n"
    assert f"{failure}.runs" in repr(session.call("checkpoint.list"))
    session.call("session.close")


@pytest.mark.parametrize(
    ("command", "key", "words"),
    [
        ((), "stranger", "exited with code 255, and said: (?s:.*)Permission denied"),
        (("PATH=/absent", "corral", "serve"), "key", "no `corral` on its PATH. Install Corral"),
        (("corral", "stop", "--stdio"), "key", "The Corral there is too old"),
    ],
)
def test_a_link_that_cannot_be_made_says_why(daemon, client, sshd, command, key, words):
    with pytest.raises(RpcError, match=words) as refused:
        open_there(daemon, sshd, via=sshd.via(*command, key=key), client=client)
    assert refused.value.code == "remote_failed"


def test_the_far_hosts_requirements_hold_too(daemon, client, sshd):
    required = sshd.root / "requirements.toml"
    required.write_text(
        'profiles = ["workspace"]\napprovals = ["never"]\ndeny = ["kept"]\n'
        '[[rules]]\npattern = ["uname"]\ndecision = "forbidden"\n'
    )
    (sshd.files / "kept").write_text("kept")
    try:
        session = open_there(daemon, sshd, client=client)
        assert session.run("cat kept")["exit_code"] == 1
        assert "on the far host" in session.exec("true && uname")["output"]
        for change in ({"profile": "danger-full-access"}, {"approval": "on-request"}):
            with pytest.raises(RpcError, match="on the far host"):
                session.call("session.update", **change)
        with pytest.raises(RpcError, match="on the far host"):
            session.call("session.grant", grant={"network": {"allow": ["example.org"]}})
    finally:
        required.write_text("")
