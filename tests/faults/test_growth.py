"""What a client or a model can pile up in the daemon has an end."""

import shutil
import subprocess

import pytest
from PIL.PngImagePlugin import PngInfo

import pictures
from authority.tools import writing
from corral_daemon.base import limits
from harness import RpcError, until

MIB = 1 << 20


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def picture(workspace):
    """Its result has 16 MiB, less a little."""
    padding = PngInfo()
    padding.add(b"paDd", bytes(12 * MIB - 200))
    (workspace / "a.png").write_bytes(pictures.picture(pnginfo=padding))
    return '{"path": "a.png"}'


def images_read(client):
    return client.call("daemon.status")["tools"].get("view_image", {}).get("calls", 0)


def test_the_bytes_of_requests_in_flight(session):
    id, data = session.start("sleep", "600", stdin=True), bytes(30 * MIB)
    writes = [session.send("process.write", process_id=id, data=data) for _ in range(8)]
    with pytest.raises(RpcError, match=r"limit.*256 MiB of requests"):
        session.call("process.write", process_id=id, data=data)
    assert not session.client.answered(writes[-1])
    session.call("process.kill", process_id=id)
    assert session.client.answered(writes[-1], within=30)
    id = session.start("cat", stdin=True)
    assert session.call("process.write", process_id=id, data=data)["accepted_bytes"] == len(data)


def test_the_output_of_one_dispatch(session, picture):
    calls = [("view_image", picture)] * 10 + [("update_plan", '{"plan": []}')]
    items = [
        {"type": "function_call", "call_id": str(n), "name": name, "arguments": arguments}
        for n, (name, arguments) in enumerate(calls)
    ]
    step = session.call("step.open")["step"]
    *images, plan = session.call("step.dispatch", step=step, items=items)["results"]
    notes = [result["output"] for result in images if isinstance(result["output"], str)]
    assert len(notes) == 2 and "left out" in notes[0]
    assert plan["output"] == "Plan updated"


def test_pictures_wait_for_a_client_that_does_not_read_and_few_are_kept(daemon, client, picture):
    deaf = daemon.session(linger=600)
    for _ in range(20):
        deaf.begin("view_image", picture)
    until(lambda: images_read(client))
    attentive = daemon.session()
    for _ in range(6):  # With nothing to hold them back, the others would keep pace with these.
        assert attentive.tool("view_image", picture)["status"] == "completed"
    assert images_read(client) - 6 <= 2 * limits.IMAGE_READS
    deaf.client.close()
    until(lambda: images_read(client) == 26)
    assert len(client.call("session.resume", session=deaf.id)["results"]) == 8


def test_grants_in_all_the_places_of_a_session(session, root):
    folders = [root / str(n) for n in range(16)]
    for folder in folders:
        folder.mkdir()
    for round in range(limits.GRANTS // 16 // 16):
        names = [f"{round}.{n}" for n in range(16)]
        session.call("session.update", environments=[{"id": name} for name in names])
        sent = [
            session.send("session.grant", grant=writing(folder), environment_id=name)
            for name in names
            for folder in folders
        ]
        for id in sent:
            session.client.answer(id)
    session.call("session.update", environments=None)
    with pytest.raises(RpcError, match=r"limit.*4096 grants"):
        session.call("session.grant", grant=writing(folders[0]))
    session.output("true")


def test_a_git_folder_that_keeps_being_replaced_piles_nothing_up(
    daemon, open_session, root, workspace
):
    subprocess.run(["git", "init", "-q", "--template=", root / "model"], check=True)
    session = open_session(profile={"git": "commit"})
    counts = []
    for _ in range(60):
        shutil.copytree(root / "model/.git", workspace / ".git")
        session.output("true")
        shutil.rmtree(workspace / ".git")
        counts.append(daemon.process.num_fds() + len(daemon.descendants()))
    assert min(counts[-20:]) <= max(counts[:20])


def test_rules_files(daemon):
    (daemon.config / "rules").mkdir(parents=True)
    for n in range(limits.RULES_FILES + 1):
        (daemon.config / f"rules/{n}.rules").touch()
    with pytest.raises(RpcError, match=r"invalid_config.*more than 1024 rules files"):
        daemon.session()
