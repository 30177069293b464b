"""Nothing of a session is left, however it ends."""

from pathlib import Path

import pytest

from harness import is_alive, until
from sandbox.table import NO_SURVIVORS, promised
from sandbox.tools import HOSTS, on_brokered

pytestmark = pytest.mark.usefixtures("loaded_shell")

# Each leaves its parent, its group and its session. The last one is waiting for the broker.
ESCAPING = """
trap '' TERM HUP; mkfifo fifo
(setsid sleep 64.5 &); (setsid sh -c 'sleep 64.5 & wait' &); (setsid cat fifo &)
"""


def escapees(daemon):
    until(lambda: len(daemon.descendants("sleep", "64.5")) == 2)
    return daemon.descendants("sleep", "64.5") + until(lambda: daemon.descendants("cat", "fifo"))


def test_cancelling(host, daemon, session):
    arguments = {"cmd": f"{ESCAPING} sleep 60", "yield_time_ms": 30_000}
    call = session.begin("exec_command", arguments, "doomed")
    processes = escapees(daemon)
    session.call("tool.cancel", call_id="doomed")
    session.client.answer(call)
    assert any(map(is_alive, processes)) != promised(NO_SURVIVORS, host)


@pytest.mark.parametrize("name", ["user", "abi2", "no-notification", "brokered", "brokered-abi2"])
def test_killing_the_daemon(name, start_daemon, root):
    wrapper, variables = HOSTS[name]
    daemon = start_daemon(wrapper, **variables)
    session = daemon.session()
    session.output(f"mkdir /tmp/{root.name} /dev/shm/{root.name}")
    session.live(f"{ESCAPING} sleep 60")
    escapees(daemon)
    everyone = daemon.descendants()
    daemon.process.kill()
    until(lambda: not any(map(is_alive, everyone)))
    assert not any(Path(folder, root.name).exists() for folder in ("/tmp", "/dev/shm"))


@on_brokered
def test_closing_removes_what_the_session_made_and_nothing_else(session, root):
    made, taken = (Path("/tmp", f"{root.name}-{name}") for name in ("made", "taken"))
    deep = "/".join("d" * 150)
    script = f"mkdir -p {made}/{deep} {taken}; ln -s {root} {made}/link; chmod 0 {made}/d"
    tmp, *_, memory = session.output(f"set -e; echo $TMPDIR; {script}; ipcmk -M 64").split()
    taken.rmdir()
    taken.write_text("the host's")
    try:
        session.call("session.close")
        assert taken.read_text() == "the host's"
    finally:
        taken.unlink()
    assert not made.exists() and not Path(tmp).exists() and (root / "ws").exists()
    segments = Path("/proc/sysvipc/shm").read_text().splitlines()
    assert memory not in [segment.split()[1] for segment in segments]
