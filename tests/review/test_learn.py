"""`corral policy learn`."""

import json
import os
import socket
import subprocess
import tomllib

import pytest

from sandbox.tools import SECRET, put, snapshot


def learn(corral, script, *flags):
    result = corral("policy", "learn", *flags, "--", "sh", "-c", script)
    assert result.returncode == 0, result.stderr
    assert result.stdout.replace("\n", "").isprintable()
    return tomllib.loads(result.stdout), result


@pytest.fixture
def cli(daemon, root, workspace):
    """On one tier, for what does not depend on it."""
    env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket), "HOME": str(root / "home")}
    return lambda *argv: daemon.cli(*argv, cwd=workspace, env=env)


def test_the_profile_allows_the_command_and_no_more(corral, root, server):
    log, out = put(root / "logs/log"), put(root / 'home/o "u"\x1bt/old').parent
    script = f"""echo noise; s=0; echo more >>{log} || s=1
        touch '{out}/old' '{out}/new' || s=1
        curl -fsS --noproxy '' http://{server}/ || s=1; exit $s"""
    before = snapshot(log.parent, out)
    profile, result = learn(corral, script)
    assert snapshot(log.parent, out) == before
    assert profile == {
        "extends": "workspace",
        "files": {"write": [f"~/{out.name}", str(log)]},
        "network": {"allow": [server]},
    }
    assert result.stderr.startswith("noise\n")

    saved = put(root / "learned.toml", result.stdout)
    assert corral("run", "--profile", saved, "--", "sh", "-c", script).returncode == 0
    assert (out / "new").exists()
    assert corral("run", "--profile", saved, "--", "touch", root / "logs/new").returncode == 1
    assert learn(corral, script, "--profile", saved)[0] == {"extends": str(saved)}


def test_credentials_are_never_proposed(corral, root, workspace):
    home = root / "home"
    put(home / ".ssh/id"), put(home / ".netrc"), put(home / ".config/tool/settings")
    (workspace / "link").symlink_to(home / ".netrc")
    script = """cat ~/.ssh/id link; ls ~/.ssh; echo >>~/.ssh/authorized_keys; echo >>~/.netrc
        mkdir ~/.aws ~/.config/gh ~/.config/new; touch ~/new ~/../beside ~/.config/tool/settings"""
    profile, result = learn(corral, script)
    assert profile == {"extends": "workspace", "files": {"write": ["~/.config/tool/settings"]}}
    assert f"# Left out: credentials are never proposed.\n#   read {home}/.ssh/id" in result.stdout
    assert SECRET not in result.stdout + result.stderr


def test_a_command_that_stops_at_each_denial_is_learned_in_rounds(cli, root):
    first, second = put(root / "first"), put(root / "second")
    script = f"echo >{first} && echo >{second}"
    profile, result = learn(cli, script)
    assert profile["files"] == {"write": [str(first)]}
    flags = result.stderr.partition("learn again and add ")[2].split()
    assert learn(cli, script, *flags)[0]["files"] == {"write": [str(first), str(second)]}
    assert second.read_text() == SECRET


def test_what_the_profile_closes_stays_closed(cli, root, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    for name in (".env", "vendor/file", ".claude/settings", "../lib/__pycache__/a.pyc"):
        put(workspace / name)
    base = put(root / "base.toml", '[files]\ndeny = [".env"]\nread_only = ["vendor"]')
    script = """cat .env; touch vendor/file .claude/settings .git/config ../lib/__pycache__/a.pyc
        git add vendor"""
    assert learn(cli, script, "--profile", base)[0] == {"extends": str(base), "git": "commit"}
    assert learn(cli, "git status")[0] == {"extends": "workspace"}


def test_many_files_become_their_folder(corral, root):
    many = [put(root / f"data/many/{number}/file") for number in range(9)]
    few = [put(root / f"data/few/{number}") for number in range(2)]
    dotfiles = [put(root / f"home/.{number}") for number in range(9)]
    base = put(root / "base.toml", 'files.read = ["/usr", "/bin", "/lib", "/lib64", "/etc"]')
    script = " ".join(["cat", *map(str, many + few + dotfiles)])
    profile, result = learn(corral, script, "--profile", base)
    expected = [*map(str, few), f"{root}/data/many", *(f"~/{path.name}" for path in dotfiles)]
    assert profile["files"] == {"read": expected}
    saved = put(root / "learned.toml", result.stdout)
    assert corral("run", "--profile", saved, "--", "sh", "-c", script).stdout == SECRET * 20


def test_a_given_read_flag_does_not_take_other_reading_away(cli, root):
    profile = learn(cli, "true", "--read", put(root / "home/.npmrc"))[0]
    assert profile["files"] == {"also_read": ["~/.npmrc"]}


def test_a_published_port_is_kept(cli):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert learn(cli, "true", "--publish", port)[0]["network"] == {"publish": [port]}


def test_a_name_that_toml_cannot_hold_is_left_out(cli, root):
    (root / os.fsdecode(b"a\xff")).mkdir()
    profile, result = learn(cli, f"cd {root}/a*; touch new")
    assert (profile, "not UTF-8" in result.stdout) == ({"extends": "workspace"}, True)


def test_sockets_and_internal_addresses_are_left_to_the_user(session, root):
    """Nothing runs here, and nothing is dialled."""
    hosts = ["pypi.test:443", "10.1.2.3:80", "[fe80::1]:80"]
    grants = {host: {"network": {"allow": [host]}} for host in hosts}
    grants[f"{root}/agent"] = {"network": {"unix_sockets": [f"{root}/agent"]}}
    denials = [{"operation": "connect", "target": t, "grant": g} for t, g in grants.items()]
    learned = session.call("policy.learn", denials=denials)
    assert [entry["value"] for entry in learned["entries"]] == hosts[:1]
    assert [len(group["denials"]) for group in learned["left_out"]] == [2, 1]


def test_the_administrators_ceiling_holds(start_daemon, root):
    inside, beyond = put(root / "data/file"), put(root / "file")
    ceiling = put(root / "requirements.toml", f'ceiling.files.write = ["{root}/data"]')
    daemon = start_daemon(CORRAL_REQUIREMENTS=str(ceiling))
    learned = json.loads(daemon.cli("policy", "learn", "--json", "touch", inside, beyond).stdout)
    assert (learned["exit_code"], learned["profile"]["files"]) == (1, {"write": [str(inside)]})
    assert "the administrator does not allow" in learned["left_out"][0]["reason"]


def test_it_never_runs_a_command_with_no_sandbox(cli, root, workspace):
    for profile in ("danger-full-access", put(root / "p.toml", 'extends = "danger-full-access"')):
        result = cli("policy", "learn", "--profile", profile, "--", "touch", "ran")
        assert (result.returncode, result.stdout) == (2, "")
        assert "has no sandbox" in result.stderr
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize("argv", [[], ["no-such-program"]])
def test_no_command_gives_no_profile(cli, argv):
    result = cli("policy", "learn", "--", *argv)
    assert (result.returncode, result.stdout) == (2, "")
    assert (argv or ["a command is required"])[0] in result.stderr


def test_a_file_that_holds_secrets_is_not_proposed(cli, root, workspace):
    put(workspace / ".env", "A_PASSWORD=not-for-commands\n")
    profile, result = learn(cli, "echo >>.env")
    assert profile == {"extends": "workspace"} and "it may hold secrets" in result.stdout
