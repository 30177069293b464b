"""`corral run --session`, `corral sessions`, and what else makes the command line last."""

import json
import subprocess

import pytest


@pytest.fixture(params=["namespaces", "brokered"])
def user(request, newcomer):
    newcomer.env["CORRAL_TIER"] = request.param
    return newcomer


def run(user, script, *flags, **options):
    return user.corral("run", "--session", "dev", *flags, "--", "sh", "-c", script, **options)


def listed(user):
    return json.loads(user.corral("sessions", "--json").stdout)


def test_a_server_files_and_grants_carry_over(user, until):
    outside = user.root / "outside"
    outside.mkdir()
    (user.workspace / "part").mkdir()
    first = "echo kept >/tmp/note-$CORRAL_SESSION_ID; sleep 603.5 &"
    assert run(user, first, "--write", outside).returncode == 0
    second = f"cat /tmp/note-$CORRAL_SESSION_ID; touch {outside}/a; pwd; echo $MINE$A_TOKEN"
    ran = run(user, second, cwd=user.workspace / "part", env={"MINE": "1", "A_TOKEN": "2"})
    assert (ran.stdout.decode(), ran.stderr) == (f"kept\n{user.workspace}/part\n1\n", b"")
    assert run(user, "pgrep -f 'sleep 603[.]5'").returncode == 0
    assert [(each["name"], each["processes"]) for each in listed(user)] == [("dev", 1)]
    assert b"dev" in user.corral("sessions").stdout

    for flags, cwd, said in [
        ([], outside, b"workspace"),
        (["--profile", "read-only"], None, b"profile"),
    ]:
        refused = run(user, "true", *flags, cwd=cwd or user.workspace)
        assert refused.returncode == 125 and b"the session dev has the " + said in refused.stderr

    assert user.corral("sessions", "close", "dev").returncode == 0
    assert not listed(user) and not user.processes("sleep", "603.5")
    assert b"no session named" in user.corral("sessions", "close", "dev").stderr


def test_runs_side_by_side_in_one_pipeline(user):
    corral = f"{' '.join(user.command)} run --session dev --"
    script = f"{corral} head -c 30000000 /dev/zero | {corral} cat | {corral} wc -c"
    with user.spawn("sh", "-c", script) as pipeline:
        assert pipeline.communicate() == (b"30000000\n", b"")
    assert len(listed(user)) == 1


def test_a_killed_run_ends_its_command_and_an_idle_session_ends(user, until):
    with user.start("run", "--session", "dev", "--", "sleep", "604.5"):
        until(lambda: len(user.processes("sleep", "604.5")) == 2)
    until(lambda: not user.processes("sleep", "604.5"))
    brief = {"CORRAL_SESSION_SECONDS": "0.1"}
    assert user.corral("run", "--session", "brief", "--", "true", env=brief).returncode == 0
    until(lambda: [each["name"] for each in listed(user)] == ["dev"])


def test_a_denial_is_explained_with_no_terminal_and_its_flag_can_be_saved(user):
    outside = user.root / "outside"
    outside.mkdir()
    touch = ("--", "touch", outside / "a")
    assert f"add --write {outside}".encode() in user.corral("run", *touch).stderr
    assert b"corral:" not in user.corral("run", "--quiet", *touch).stderr
    assert user.corral("run", "--write", outside, "--save", "--", "true").returncode == 0
    assert user.corral("run", *touch).returncode == 0
    assert not any(user.workspace.iterdir())
    (user.root / "other").mkdir()
    assert user.corral("run", *touch, cwd=user.root / "other").returncode == 1


def test_a_wrong_name_is_refused_in_plain_words(newcomer):
    for flags, said in [
        (("--session", "a/b"), b"a session's name has up to 100 letters"),
        (("--allow", "pypi,site.test"), b"use --allow-host site.test"),
    ]:
        refused = newcomer.corral("run", *flags, "--", "true")
        assert refused.returncode == 125 and said in refused.stderr


def test_completion(newcomer):
    script = newcomer.corral("completion", "bash").stdout.decode()
    script += """
        COMP_WORDS=(corral run --ses); COMP_CWORD=2
        $(complete -p corral | grep -o '_[a-z_]*corral'); echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script]) == b"--session\n"
    subprocess.run(["zsh", "-n"], input=newcomer.corral("completion", "zsh").stdout, check=True)
