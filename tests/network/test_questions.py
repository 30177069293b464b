"""Approving a host while the connection waits."""

import pytest

from network.clients import WAYS

pytestmark = pytest.mark.parametrize("tier", ["namespaces", "brokered"])


@pytest.fixture
def session(allowing):
    return allowing(approval="on-request")


def answering(client, decision):
    asked = []
    client.handlers["approval.request"] = lambda p: asked.append(p) or {"decision": decision}
    return asked


@pytest.mark.parametrize("curl", WAYS.values(), ids=WAYS)
def test_the_connection_waits_and_nothing_runs_twice(lab, session, client, web, workspace, curl):
    command = f"echo >>runs; {curl} site.test:{web.port}"
    call = session.begin("exec_command", {"cmd": command, "yield_time_ms": 30_000})
    id, _, request = client.request()
    assert request["grant"]["network"]["allow"] == [f"site.test:{web.port}"]
    assert not (lab.lookups or web.seen)
    client.reply(id, {"decision": "approved"})
    ran = client.answer(call)["exec"]
    assert (ran["output"], ran["denials"]) == ("hello\n", [])
    assert (workspace / "runs").read_text() == "\n"


@pytest.mark.parametrize(("decision", "served"), [("approved", 9), ("denied", 0)])
def test_one_answer_holds_for_one_command(session, client, web, decision, served):
    asked, url = answering(client, decision), f"site.test:{web.port}"
    ran = session.run(f"curl -sZ --parallel-immediate '{url}/[1-8]'; curl -s {url}")
    assert (len(asked), len(web.seen), len(ran["denials"])) == (1, served, int(not served))
    session.run(f"curl -s {url}")
    assert len(asked) == 2


def test_an_answer_for_the_session_holds_for_later_commands(session, client, web):
    asked = answering(client, "approved_for_session")
    for _ in range(2):
        assert session.output(f"curl -s site.test:{web.port}") == "hello\n"
    assert len(asked) == 1


def test_a_late_yes_connects_nothing(lab, session, client, web, workspace):
    command = f"curl -s site.test:{web.port} & until [ -e go ]; do sleep .02; done; kill $!; wait"
    call = session.begin("exec_command", {"cmd": command, "yield_time_ms": 30_000})
    id, _, _ = client.request()
    (workspace / "go").touch()
    (denial,) = client.answer(call)["exec"]["denials"]
    assert "the command ended before an answer" in denial["evidence"]
    client.reply(id, {"decision": "approved_for_session"})
    asked = answering(client, "denied")
    session.run(f"curl -s site.test:{web.port}")
    assert len(asked) == 1
    assert not (lab.lookups or web.seen)


@pytest.mark.parametrize("decision", ["approved", "approved_for_session"])
def test_one_yes_is_enough_for_a_private_mirror(session, client, names, serve, decision):
    names["site.test"], web = ["10.1.2.3"], serve(address="10.1.2.3")
    asked = answering(client, decision)
    for _ in range(2):
        assert session.output(f"curl -s site.test:{web.port}") == "hello\n"
    assert len(asked) == (2 if decision == "approved" else 1)


@pytest.mark.parametrize(("address", "questions"), [("127.0.0.1", 2), ("169.254.1.1", 1)])
def test_a_yes_to_a_name_is_no_yes_to_this_machine(
    session, client, names, serve, address, questions
):
    names["site.test"], web, asked = [address], serve(address=address), []

    def only_the_first(request):
        asked.append(request["grant"]["network"]["allow"])
        return {"decision": "denied" if asked[1:] else "approved"}

    client.handlers["approval.request"] = only_the_first
    (denial,) = session.run(f"curl -s site.test:{web.port}")["denials"]
    entries = [f"site.test:{web.port}", f"{address}:{web.port}"]
    assert denial["grant"]["network"]["allow"] == entries
    assert asked == [[entry] for entry in entries[:questions]]
    assert not web.seen


def test_a_yes_does_not_lift_a_ceiling(own_daemon, root, names, serve):
    names["site.test"], web = ["10.1.2.3"], serve(address="10.1.2.3")
    (root / "ceiling.toml").write_text('ceiling.network.allow = ["*"]')
    session = own_daemon(CORRAL_REQUIREMENTS=f"{root}/ceiling.toml").session(approval="on-request")
    answering(session.client, "approved")
    assert session.run(f"curl -s site.test:{web.port}")["denials"]
    assert not web.seen


def test_abort_ends_the_command_that_asked(session, client, web, workspace):
    answering(client, "abort")
    ran = session.run(f"curl -s site.test:{web.port}; sleep 20; touch went-on")
    assert ran["exit_code"] not in (0, None)
    assert not (web.seen or (workspace / "went-on").exists())


def test_a_running_command_gets_what_was_approved_since(session, client, web, workspace):
    asked, curl = answering(client, "approved_for_session"), f"curl -s site.test:{web.port}"
    earlier = session.live(f"until [ -e go ]; do sleep .02; done; {curl}")
    session.output(curl)
    (workspace / "go").touch()
    assert session.write(earlier, yield_time_ms=30_000)["exec"]["output"] == "hello\n"
    assert len(asked) == 1
