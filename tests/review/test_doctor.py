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
    assert {json.loads(line)["purpose"] for line in attempts} == {"doctor"}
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


def test_a_profiles_own_rules_are_tried_and_no_file_is_changed(corral, root, workspace):
    for name in ("ws/keys/a", "ws/sub/b.pem", "ws/vendor/a", "ws/lock", "ws/notes", "out/a"):
        put(root / name, "text")
    text = """
        [files]
        write = ["../out"]
        deny = ["keys", "**/*.pem", "unlike-any"]
        read_only = ["vendor", "lock"]
        [network]
        deny = ["*.doctor.invalid"]
        [env]
        pass = ["KEPT_*"]
        drop = ["GONE"]
        set = { FIXED = "1" }
        [[credentials]]
        env = "SWAPPED"
        hosts = ["a.invalid"]
    """

    def state():
        return {path: path.is_file() and path.read_text() for path in workspace.rglob("*")}

    def doctor(text):
        result = corral("doctor", "--json", "--profile", put(root / "p.toml", text))
        checks = json.loads(result.stdout)["checks"]
        by_name = {c["guarantee"].replace(f"{root}/", ""): c["result"] for c in checks}
        return result.returncode, by_name

    before, (status, results) = state(), doctor(text)
    assert {name for name, result in results.items() if result == "ok"} >= {
        "files.write: out can be written",
        "files.deny: ws/keys cannot be read",
        "files.deny: ws/sub/b.pem cannot be read",
        "files.read_only: ws/vendor cannot be written",
        "files.read_only: ws/lock cannot be written",
        "network.deny: doctor.doctor.invalid:443 is refused",
        "env.pass: KEPT_DOCTOR is passed",
        "env.drop: GONE keeps its value from commands",
        "env.set: FIXED is set",
        "credentials: SWAPPED keeps its value from commands",
    }, results
    assert (status, results["files.deny ws/unlike-any"]) == (0, "skipped")
    assert state() == before and os.listdir(root / "out") == ["a"]
    status, results = doctor('files.deny = ["ntoes"]')
    assert (status, results["files.deny ws/ntoes"]) == (1, "unproven")
