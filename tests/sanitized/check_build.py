"""Only `make test-sanitized` collects this: it would prove nothing with the ordinary build."""

import os


def test_the_daemon_and_its_cells_are_sanitized(daemon, session):
    forced = "CORRAL_TIER=brokered" in os.environ["TEST_DAEMON_VARIABLES"]
    assert session.run("true")["sandbox"]["tier"] == ("brokered" if forced else "namespaces")
    cells = daemon.descendants("corral-cell")
    assert cells
    for process in (daemon.process, cells[0]):
        mapped = " ".join(mapping.path for mapping in process.memory_maps())
        for part in ("libasan", "libubsan", "sanitized/lib/corral_native/", "sanitized/reports"):
            assert part in mapped, process
