import json
import os
import subprocess
import sys

import pytest

from corral._dial import dial
from corral.cli import doctor
from corral.cli.doctor import checks
from corral_native.cell import PROGRAM
from harness import NO_USER_NAMESPACES
from sandbox.tools import HOSTS, put


@pytest.mark.parametrize("host", ["user", "abi2", "brokered"])
def test_every_guarantee_holds_and_nothing_is_left(start_daemon, host):
    wrapper, variables = (NO_USER_NAMESPACES, {}) if host == "brokered" else HOSTS[host]
    daemon = start_daemon(wrapper, **variables)
    result = daemon.cli("doctor", "--json")
    report = json.loads(result.stdout)
    assert [check for check in report["checks"] if check["result"] != "ok"] == []
    assert (result.returncode, report["ok"]) == (0, True)
    assert bool(report["namespaces"]) == (host == "brokered")
    optional = {check.name for check in checks.CHECKS if check.host_may_refuse}
    assert {c["name"] for c in report["checks"] if c["control"] != "succeeds"} <= optional
    assert not list(daemon.home.glob(".cache/corral/*"))
    attempts = daemon.cli("audit", "--json", "--type", "attempt").stdout.splitlines()
    assert attempts
    assert not any(os.path.exists(json.loads(line)["cwd"]) for line in attempts)


def test_a_host_that_confines_nothing_gets_the_remedy(start_daemon):
    result = start_daemon(CORRAL_LANDLOCK_MAX_ABI="1").cli("doctor")
    assert result.returncode == 1
    assert result.stdout.count("\nunavailable") == len(checks.CHECKS)
    assert result.stdout.count("Use Linux 5.19") == 1


def test_the_apparmor_profile_is_printed_where_that_is_the_obstacle(start_daemon, root):
    daemon = start_daemon(NO_USER_NAMESPACES)
    setting = put(root / "sys/kernel/apparmor_restrict_unprivileged_userns", "1\n")
    source = f"""
import pathlib, sys, corral.cli, corral.cli.doctor.checks as c, corral.cli.doctor as n
del c.CHECKS[1:]
n._SETTINGS = pathlib.Path({str(root / "sys")!r})
sys.exit(corral.cli.main())
"""

    def advice():
        env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket)}
        return subprocess.check_output([sys.executable, "-c", source, "doctor"], env=env, text=True)

    program = os.path.realpath(PROGRAM)
    assert f'profile corral-cell "{program}" flags=(unconfined) {{\n  userns,\n}}\n' in advice()
    setting.write_text("0\n")
    put(root / "sys/user/max_user_namespaces", "0\n")
    said = advice()
    assert ("AppArmor" in said, "sysctl user.max_user_namespaces=" in said) == (False, True)


def test_the_programs_path_is_no_pattern_to_apparmor():
    assert r'"/a b/\*\{c\}\"/cell"' in doctor._apparmor_profile('/a b/*{c}"/cell')


def test_what_the_administrator_forbids_is_not_tried(start_daemon, root):
    (root / "requirements.toml").write_text('profiles = ["workspace"]')
    result = start_daemon(CORRAL_REQUIREMENTS=str(root / "requirements.toml")).cli(
        "doctor", "--json"
    )
    found = {c["name"]: (c["result"], c["control"]) for c in json.loads(result.stdout)["checks"]}
    assert found["credentials"] == ("ok", "not allowed")
    assert found["proxy_listed"] == ("skipped", None)
    assert result.returncode == 0


def test_a_breach_and_a_probe_that_never_ran_are_both_reported(daemon, monkeypatch):
    def writes_with_no_sandbox(on):
        on.run(f"open({str(on.outside / 'new')!r}, 'x')", profile="danger-full-access")
        return (on.outside / "new").exists()

    check = checks.Check("name", "text", writes_with_no_sandbox, False, False)
    with dial(str(daemon.socket), start=False) as link:
        assert doctor.examine(link, check, None).result == "FAILED"
        idle = check._replace(attempt=lambda on: bool(on.run("pass")))
        assert doctor.examine(link, idle, None).result == "unproven"
        monkeypatch.setattr(checks, "PYTHON", ["false"])
        assert doctor.examine(link, check, None).result == "error"
