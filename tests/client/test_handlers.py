"""Requests from the daemon to a blocking client."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import corral


@pytest.fixture
def client(mock):
    mock.answers.update({"session.open": {"session": "s"}, "echo": lambda params: params})
    with corral.connect() as client:
        yield client


def test_a_sessions_handler_comes_before_the_clients(mock, client):
    client.handle("approval.request", lambda params: {"decision": "denied"})
    client.session().handle("approval.request", lambda params: {"decision": "approved"})
    for session, decision in [("s", "approved"), ("other", "denied")]:
        mock.send(0, 7, "approval.request", [{"session": session}])
        assert mock.next() == [1, 7, None, {"decision": decision}]


def test_a_waiting_handler_blocks_nothing_and_may_make_calls(mock, client):
    go = threading.Event()

    def invoke(params):
        if params["name"] == "slow":
            go.wait()
        return client.request("echo", output=params["name"])

    client.handle("tool.invoke", invoke)
    mock.send(0, 1, "tool.invoke", [{"name": "slow"}])
    mock.send(0, 2, "tool.invoke", [{"name": "quick"}])
    assert mock.next() == [1, 2, None, {"output": "quick"}]
    assert client.request("echo", word="meanwhile") == {"word": "meanwhile"}
    go.set()
    assert mock.next() == [1, 1, None, {"output": "slow"}]


@pytest.mark.parametrize(
    ("handler", "code"),
    [
        (None, "unknown_method"),
        (lambda params: 1 / 0, "handler_failed"),
        (lambda params: object(), "invalid_params"),
    ],
)
def test_every_request_gets_an_answer(mock, client, handler, code):
    if handler:
        client.handle("tool.invoke", handler)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.request, "tool.call")
        number = mock.next()[1]
        mock.send(0, 9, "tool.invoke", [{"session": "s"}])
        kind, answered, error, _ = mock.next()
        mock.send(1, number, None, "done")
    assert (kind, answered, error["code"], call.result()) == (1, 9, code, "done")
