"""Only `make test-sanitized` collects this: it would prove nothing with the ordinary build."""

import os

from sandbox.shells import Shells


def test_the_daemon_and_its_cells_are_sanitized(daemon, session):
    forced = "CORRAL_TIER=brokered" in os.environ["TEST_DAEMON_VARIABLES"]
    assert session.run("true")["sandbox"]["tier"] == ("brokered" if forced else "namespaces")
    cells = daemon.descendants("corral-cell")
    assert cells
    for process in (daemon.process, cells[0]):
        mapped = " ".join(mapping.path for mapping in process.memory_maps())
        for part in ("libasan", "libubsan", "sanitized/lib/corral_native/", "sanitized/reports"):
            assert part in mapped, process


def test_the_loaded_shell_is_sanitized(session, workspace):
    mapped = Shells(session, workspace).forked("cat /proc/$$/maps; :").ran.stdout
    assert b"libasan" in mapped and b"libubsan" in mapped
