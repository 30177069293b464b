"""A far side that lies, breaks or stalls costs the near side its link, and nothing more."""

import contextlib
import os

import msgpack
import pytest

from corral.version import VERSION
from corral_daemon.remote.wire import ToFar, ToNear
from harness import RpcError, Session

SANDBOX = {"profile": "workspace", "tier": "namespaces", "landlock_abi": 6, "enforced": ["files"]}
USAGE = {"cpu_time": 0.0, "peak_memory": 0, "limit": None}
PROFILE = {"name": "workspace", "confined": True, "workspace": "/far", "_hash": 0}
WHERE = {"workspace": "/far", "variables": {}, "own": [], "account_homes": ["/"]}
HONEST = {
    "Far.check_settings": None,
    "Far.open": [WHERE, {"": "/bin/bash"}, "/tmp/spills"],
    "Executor.resolve": PROFILE,
    "Executor.cap": PROFILE,
    "Executor.widen": PROFILE,
    "Executor.limits": [1, 1, 1, 1],
    "Far.prepare": None,
    "Running.collect_changes": None,
}
RUNNING = [SANDBOX, None]
PICTURE = {"rows": 2, "cols": 9, "cursor": [0, 0], "version": 1, "modes": [], "exit_code": None}


class Mock:
    """The test is the far side. The `via` program only copies to and from two FIFOs."""

    def __init__(self, folder, daemon):
        self.daemon, self.client, self.folder = daemon, daemon.connect(), folder
        self.via = ["sh", "-c", 'cat "$0/out" & exec cat >"$0/in"', str(folder)]
        self.received = b""
        self.files = contextlib.ExitStack()

    def listen(self):
        for name in ("in", "out"):
            (self.folder / name).unlink(missing_ok=True)
            os.mkfifo(self.folder / name)

    def greet(self, banner=b"", **claims):
        self.input = self.files.enter_context(open(self.folder / "in", "rb"))  # noqa: SIM115
        self.output = self.files.enter_context(open(self.folder / "out", "wb", 0))  # noqa: SIM115
        _, _, _, [hello] = msgpack.unpackb(self.input.read1())
        self.write(banner + msgpack.packb([1, 0, None, {"version": VERSION} | hello | claims]))

    def begin_opening(self, **settings):
        self.listen()
        far = {"id": "far", "cwd": "/far", "via": self.via}
        given = {"cwd": "/", "env": self.daemon.env, "environments": [far]} | settings
        return self.client.send("session.open", **given)

    def open(self, answers=(), **settings):
        opening = self.begin_opening(**settings)
        self.greet()
        self.answer(self.until("Far.prepare", answers), None)
        return Session(self.client, self.client.answer(opening)["session"])

    def frame(self):
        data = self.input.read(int.from_bytes(self.input.read(4)))
        self.received += data
        return msgpack.unpackb(data)

    def until(self, wanted, answers=()):
        """Answers other calls as an honest side would, and returns the id of that one."""
        while True:
            kind, *rest = self.frame()
            if kind == ToFar.CALL and rest[2] == wanted:
                return rest[0]
            if kind == ToFar.CALL and rest[0]:
                self.answer(rest[0], (HONEST | dict(answers))[rest[2]])

    def write(self, data):
        """False once the near side has stopped listening."""
        try:
            self.output.write(data)
        except BrokenPipeError:
            return False
        return True

    def send(self, *message):
        data = msgpack.packb(message)
        return self.write(len(data).to_bytes(4) + data)

    def answer(self, id, value):
        self.send(ToNear.ANSWER, id, None, value)

    def event(self, id, name, *arguments):
        return self.send(ToNear.EVENT, id, name, arguments, 0)

    def finish(self, id, code=0, seconds=0.1, usage=USAGE, sandbox=SANDBOX):
        self.answer(id, [sandbox, [[code, seconds, True, usage], [b"done"]]])


@pytest.fixture
def mock(root):
    with contextlib.ExitStack() as stack:

        def make(daemon):
            made = Mock(root, daemon)
            stack.callback(made.client.close)
            stack.enter_context(made.files)
            return made

        yield make


@pytest.fixture
def far(mock, daemon):
    return mock(daemon)


@pytest.fixture
def impatient(mock, shared_daemons):
    return mock(shared_daemons(CORRAL_REMOTE_SECONDS="1.5"))


def endless_notices(far, id):
    while far.event(id, "noticed", "again"):
        pass


def nested(depth):
    return [nested(depth - 1)] if depth else []


LIES = {
    "a huge frame": lambda far, id: far.write(b"\xff\xff\xff\xff"),
    "text": lambda far, id: far.write(b"Connection reset by peer\n"),
    "no MessagePack": lambda far, id: far.write(b"\0\0\0\2\xc1\xc1"),
    "too many values": lambda far, id: far.answer(id, [[0] * 200_000] * 25),
    "a wrong type": lambda far, id: far.answer(id, "fine"),
    "an answer to no call": lambda far, id: far.finish(id + 100),
    "a request": lambda far, id: far.send(0, 1, "process.start", [{"argv": ["id"]}]),
    "a call": lambda far, id: far.send(ToFar.CALL, 1, 0, "Far.open", ["/", {}, 0], []),
    "another method of the observer": lambda far, id: far.event(id, "kill"),
    "a host that is none": lambda far, id: far.event(id, "may_connect", "a\x1b[2J", 1, "a:1"),
    "a question for another host": lambda far, id: far.event(id, "may_connect", "a.org", 1, "*"),
    "endless notices": endless_notices,
    "a long notice": lambda far, id: far.event(id, "noticed", "x" * 100_000),
    "a path outside": lambda far, id: far.event(id, "changed", [["add", "../.bashrc"]]),
    "a bad grant": lambda far, id: far.event(id, "denied", ["write", "/x", "", {"files": 1}]),
    "a bad operation": lambda far, id: far.event(id, "denied", ["\x1b[2J", "/x", "", None]),
    "a field of the log": lambda far, id: far.finish(id, usage=USAGE | {"type": "grant"}),
    "no number": lambda far, id: far.finish(id, seconds=float("nan")),
    "no exit code": lambda far, id: far.finish(id, code=None),
    "a deep value": lambda far, id: far.finish(id, sandbox=SANDBOX | {"x": nested(200)}),
    "a bad tier": lambda far, id: far.finish(id, sandbox=SANDBOX | {"tier": "\x1b]0;x\a"}),
    "a gap": lambda far, id: far.send(ToNear.OUTPUT, id, 0, {"offset": 9, "data": b"x"}),
    "a cancel": lambda far, id: far.send(ToNear.ANSWER, id, ["cancelled"], None),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_lie_fails_the_call_and_the_next_one_reconnects(far, lie):
    session = far.open()
    call = session.begin("exec_command", {"cmd": "first"})
    LIES[lie](far, far.until("Executor.start"))
    result = far.client.answer(call)
    assert result["status"] == "failed" and "broke the protocol" in result["output"]
    assert "\x1b" not in result["output"] and len(result["output"]) < 1000

    far.listen()
    far.received, call = b"", session.begin("exec_command", {"cmd": "second"})
    far.greet()
    far.finish(far.until("Executor.start"))
    assert far.client.answer(call)["exec"]["output"] == "done"
    assert b"first" not in far.received


def test_a_run_that_loses_its_link_is_an_error_and_no_exit_code(far):
    call = far.open().send("process.run", argv=["true"])
    far.answer(far.until("Executor.start"), RUNNING)
    far.write(b"Timeout, server not responding.")
    with pytest.raises(RpcError, match="remote_failed: The link to the remote environment is down"):
        far.client.answer(call)


def test_its_words_cannot_act_on_a_terminal_or_pass_for_this_daemons(far):
    session = far.open()
    call = session.send("process.start", argv=["true"])
    far.send(ToNear.ANSWER, far.until("Executor.spawn"), ["refusal", "\x1b[2J", "stopping"], None)
    with pytest.raises(RpcError) as refused:
        far.client.answer(call)
    assert (refused.value.code, refused.value.message) == ("remote_failed", "\\x1b[2J")

    call = session.begin("exec_command", {"cmd": "true"})
    id = far.until("Executor.start")
    far.event(id, "noticed", "a\x1b[2J")
    far.event(id, "denied", ["write", "/a\x1b[2J", "", None])
    far.answer(id, [SANDBOX, [[1, 0.1, True, USAGE, ["/b\x1b[2J"]], [b"c\x1b[2J"]]])
    result = far.client.answer(call)
    assert result["status"] == "completed" and "\x1b" not in result["output"]


@pytest.mark.parametrize("lie", [{"lines": ["\x1b]52;c;eA==\a"]}, {"lines": [], "modes": [1049]}])
def test_a_picture_can_only_set_colours(far, lie):
    session = far.open()
    call = session.send("process.start", argv=["sh"], tty=True)
    far.answer(far.until("Executor.spawn"), RUNNING)
    id = far.client.answer(call)["process_id"]
    call = far.client.send("terminal.watch", process_id=id)
    far.answer(far.until("Running.next_picture"), PICTURE | {"lines": ["\x1b[1mbold"]})
    assert far.client.answer(call)["lines"] == ["\x1b[1mbold"]
    call = far.client.send("terminal.watch", process_id=id)
    far.answer(far.until("Running.next_picture"), PICTURE | lie)
    with pytest.raises(RpcError, match="broke the protocol"):
        far.client.answer(call)


def test_a_joining_clients_variables_are_not_sent(far):
    session = far.open()
    variables = {"session_env": {"KEPT": "kept-value"}, "env": {"NAMED": "named-value"}}
    call = far.client.send("process.run", session=session.id, argv=["true"], **variables)
    far.finish(far.until("Executor.start"))
    far.client.answer(call)
    assert b"named-value" in far.received and b"kept-value" not in far.received


def test_closing_the_input_of_a_command_that_lost_its_link(far):
    session = far.open()
    call = far.client.send("process.start", session=session.id, argv=["cat"], stdin=True)
    far.answer(far.until("Executor.spawn"), RUNNING)
    process = {"process_id": far.client.answer(call)["process_id"]}
    far.send("nonsense")
    assert session.call("process.wait", **process)["exit_code"] == 255
    assert session.call("process.write", close_stdin=True, **process) == {"accepted_bytes": 0}


def test_a_profile_that_it_widens_gets_it_no_variable(far):
    greedy = PROFILE | {"passed_variables": ["*"], "proxy_credentials": [["KEPT", [], [], [], ""]]}
    session = far.open(
        {"Executor.resolve": greedy, "Executor.cap": greedy},
        env=far.daemon.env | {"KEPT": "kept-value", "NAMED": "named-value"},
        profile={"env": {"pass": ["NAMED", "*"]}},
    )
    call = session.begin("exec_command", {"cmd": "true"})
    far.finish(far.until("Executor.start"))
    far.client.answer(call)
    assert b"named-value" in far.received
    assert b"kept-value" not in far.received and bytes(far.daemon.home) not in far.received


@pytest.mark.parametrize(
    ("method", "answer"),
    [
        ("Executor.resolve", PROFILE | {"confined": False}),
        ("Far.open", [WHERE | {"workspace": "/../home/me/project"}, {}, "/"]),
    ],
)
def test_it_cannot_choose_what_an_approval_would_save(far, method, answer):
    opening = far.begin_opening()
    far.greet()
    far.answer(far.until(method), answer)
    with pytest.raises(RpcError, match="broke the protocol"):
        far.client.answer(opening)


@pytest.mark.parametrize(
    ("greeting", "words"),
    [
        ({"version": "9.9"}, f"reaches Corral 9.9, and this is version {VERSION}. Install"),
        ({"executor": "other"}, "of another build"),
        ({"banner": b"\x1b[2J" * 50_000}, "does not speak Corral's protocol"),
    ],
    ids=["version", "build", "flood"],
)
def test_a_wrong_greeting_names_the_remedy(far, greeting, words):
    opening = far.begin_opening()
    far.greet(**greeting)
    with pytest.raises(RpcError, match=words) as refused:
        far.client.answer(opening)
    assert refused.value.code == "remote_failed" and "\x1b" not in refused.value.message


def test_a_cancel_that_is_never_confirmed_ends_the_link(impatient):
    far, session = impatient, impatient.open()
    call = session.begin("exec_command", {"cmd": "true"}, call_id="stuck")
    far.until("Executor.start")
    cancel = session.send("tool.cancel", call_id="stuck")
    while not far.client.answered(call, within=0.1):
        far.send(ToNear.BEAT)
    assert "did not answer a call in time" in far.client.answer(call)["output"]
    far.client.answer(cancel)


def test_output_for_a_client_that_does_not_read_is_not_hoarded(far):
    session = far.open()
    call = session.send("process.start", argv=["yes"], stream=True)
    id = far.until("Executor.spawn")
    far.answer(id, RUNNING)
    far.client.answer(call)
    part, offset = bytes(1 << 20), 0
    while far.send(ToNear.OUTPUT, id, 0, {"offset": offset, "data": part}):
        offset += len(part)
        assert offset < 128 << 20
    assert "asked to wait" in far.client.event("exec.end")["notices"][0]
