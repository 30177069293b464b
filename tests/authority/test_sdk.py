"""Approvals and grants from the Python SDK."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import corral
from authority.tools import ESCALATED, writing


@pytest.fixture
def sdk(daemon):
    with corral.connect(daemon.socket, start=False) as client:
        yield client


def test_a_handler_gets_a_typed_request_however_late(sdk, workspace, outside):
    asked = []

    def approve(request):
        asked.append(request)
        return "approved"

    session = sdk.session(workspace, approval="on-failure", on_approval=approve)
    assert session.exec(f"sleep 1; touch {outside}/new").exit_code == 0
    [request] = asked
    assert isinstance(request, corral.ApprovalRequest)
    assert (request.kind, request.grant) == ("retry", writing(outside))
    assert request.denials[0].target == f"{outside}/new"
    assert session.exec("sleep 600", timeout=0.3).timed_out


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"on_approval": lambda _: ("denied", "use make")}, "rejected by user: use make"),
        ({"on_approval": lambda _: None}, "decision was 'None'"),
        ({"on_approval": lambda _: 1 / 0}, "ZeroDivisionError"),
        ({"approval": "on-request"}, "nobody could approve"),
    ],
)
def test_without_a_yes_it_is_refused_at_once(settings, said, sdk, workspace):
    with pytest.raises(corral.CorralError, match=said) as raised:
        sdk.session(workspace, **settings).exec("touch f", **ESCALATED)
    assert raised.value.code == "rejected" and not (workspace / "f").exists()


def test_a_handler_learns_of_a_cancel(sdk, workspace):
    asked, told = threading.Event(), threading.Event()

    def approve(request):
        asked.set()
        request.cancelled.wait()
        told.set()
        return "approved"

    session = sdk.session(workspace, on_approval=approve)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.exec, "touch f", call_id="c", **ESCALATED)
        assert asked.wait(30)
        session.cancel("c")
    assert call.exception().code == "aborted" and told.wait(30)
    assert session.exec("ls").output == ""


def test_a_grant_takes_paths(sdk, workspace, outside):
    session = sdk.session(workspace)
    [denial] = session.start(["touch", outside / "new"]).wait().denials
    assert denial.grant == writing(outside)
    session.grant({"files": {"write": [outside]}})
    assert session.exec(f"touch {outside}/new").exit_code == 0
    with pytest.raises(corral.CorralError, match="unknown field `wirte`"):
        session.grant({"files": {"wirte": []}})


def test_a_resumed_session_is_asked_again(sdk, daemon, workspace):
    old = daemon.session(cwd=str(workspace), approval="on-request", linger=60)
    old.begin("exec_command", {"cmd": "touch f", **ESCALATED}, "c")
    old.client.request()
    old.client.close()
    done = threading.Event()
    with sdk.resume(
        old.id,
        on_approval=lambda _: "approved",
        on_event=lambda event: event.type == "call.result" and done.set(),
    ) as session:
        assert [(r.call_id, r.kind) for r in session.resumed.approvals] == [("c", "escalation")]
        assert done.wait(30) and (workspace / "f").exists()


@pytest.mark.parametrize(
    "run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"]
)
def test_the_async_sdk(run, daemon, workspace, outside):
    async def approve(request):
        return "approved" if request.kind == "escalation" else "denied"

    async def main():
        async with corral.aio.connect(daemon.socket, start=False) as client:
            session = await client.session(workspace, on_approval=approve)
            await session.exec(f"touch {outside}/a", **ESCALATED)
            await session.grant(writing(outside))
            await session.exec(f"touch {outside}/b")
            await (unattended := await client.session(workspace)).update(approval="untrusted")
            with pytest.raises(corral.CorralError, match="nobody could approve"):
                await unattended.exec("true")

    run(main)
    assert (outside / "a").exists() and (outside / "b").exists()
