"""Hosts whose /proc is not mounted in the usual way."""

import os

import pytest


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change how /proc keeps access times")
@pytest.mark.parametrize("options", ["noatime", "strictatime,nodiratime"])
def test_namespaces_work_however_proc_keeps_access_times(start_daemon, options):
    script = f'mount -o remount,bind,{options} /proc && exec "$@"'
    daemon = start_daemon(["unshare", "--mount", "--propagation=private", "sh", "-c", script, "sh"])
    ran = daemon.session().run("cat /proc/1/comm")
    assert (ran["sandbox"]["tier"], ran["output"]) == ("namespaces", "corral-cell\n")
