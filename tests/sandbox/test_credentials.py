"""Credentials, secret variables and Corral's own files."""

import os
import shutil

import pytest

from sandbox.tools import (
    SECRET,
    fails,
    is_denied,
    on_hosts,
    on_main_hosts,
    put,
    python,
    replace,
    waiting,
)

NAMES = [
    ".ssh/id_rsa",
    ".netrc",
    ".config/gh/hosts.yml",
    ".docker/config.json",
    ".mozilla/a/key4.db",
]


@on_main_hosts
@pytest.mark.parametrize("files", [{}, {"read": ["/"]}], ids=["private home", "open home"])
def test_credentials_give_permission_denied(files, open_session, unconfined, home):
    session = open_session(profile={"files": files})
    paths = " ".join(str(put(home / name)) for name in NAMES)
    put(home / ".config/tool/settings", "plain")
    output = session.run(f"chmod 700 ~/.ssh ~/.netrc 2>&-; cat {paths}; ls ~/.ssh")["output"]
    assert output.count("Permission denied") == len(NAMES) + 1
    assert SECRET not in output
    assert fails(session, "cat ~/.config/tool/settings") == (not files)
    assert unconfined.output(f"cat {paths}") == SECRET * len(NAMES)


@on_main_hosts
@pytest.mark.parametrize("change", ["created", "replaced"])
def test_later_credentials_are_closed_to_new_and_running_commands(
    change, open_session, unconfined, home
):
    session = open_session(profile={"files": {"read": ["/"]}})
    put(home / ".config/tool/settings")
    if change == "replaced":
        for name in NAMES:
            put(home / name, "old")
    script = f"cd {home}; cat " + " ".join(NAMES)
    running, control = waiting(session, script), waiting(unconfined, script)
    shutil.rmtree(home / ".ssh", ignore_errors=True)
    for name in NAMES:
        replace(home / name)
    for output in (running(), session.run(script)["output"]):
        assert output.count("Permission denied") == len(NAMES)
        assert SECRET not in output
    assert SECRET * len(NAMES) in control()


@on_hosts("root", "brokered")
def test_gh_with_a_token_does_not_meet_the_users_logins(open_session, home):
    folder = put(home / ".config/gh/config.yml").parent
    # As gh starts: it does without a file that is absent, and stops at one that it cannot read.
    start = "cat ${GH_CONFIG_DIR:-~/.config/gh}/config.yml 2>&1; true"
    passed = {"env": {"pass": ["GH_TOKEN"]}}
    held = {"credentials": [{"env": "GH_TOKEN", "hosts": ["git.example.invalid"]}]}
    for profile, seen in [
        ({}, "Permission denied"),
        (passed, "No such file"),
        (held, "No such file"),
        (passed | {"files": {"also_read": [str(folder)]}}, SECRET),
    ]:
        assert seen in open_session(profile=profile, env={"GH_TOKEN": "made-up-1"}).output(start)


@on_main_hosts
def test_a_file_that_the_host_adds_beside_credentials_can_be_read(session, home):
    session.output("true")
    put(home / ".gitconfig", "new")
    assert session.output("cat ~/.gitconfig") == "new"


@on_main_hosts
def test_a_linked_credential_is_closed_at_its_target(session, home):
    target = put(home / "dotfiles/netrc")
    (home / ".netrc").symlink_to(target)
    assert is_denied(session, "~/.netrc")
    assert is_denied(session, target)


@on_main_hosts
def test_credentials_that_a_variable_moves(open_session, root):
    env = {
        "XDG_CONFIG_HOME": f"{root}/config",
        "CARGO_HOME": f"{root}/cargo",
        "KUBECONFIG": f"{root}/one:{root}/two",
    }
    paths = [put(root / n) for n in ("config/gh/hosts.yml", "cargo/credentials.toml", "two")]
    session = open_session(env=env, profile={"files": {"read": ["/"]}})
    assert all(is_denied(session, path) for path in paths)
    assert session.output(f"cat {put(root / 'config/tool')}") == SECRET


@on_main_hosts
def test_naming_one_credential_opens_only_that(open_session, home):
    put(home / ".ssh/known_hosts", "hosts")
    put(home / ".ssh/id_rsa")
    files = {"read": ["/", "~/.ssh/known_hosts"], "write": ["~"]}
    session = open_session(profile={"files": files})
    assert session.output("touch ~/free; cat ~/.ssh/known_hosts") == "hosts"
    assert is_denied(session, "~/.ssh/id_rsa")
    assert fails(session, "touch ~/.ssh/authorized_keys")


@on_main_hosts
def test_secret_variables_go_by_whole_words(open_session):
    secret = """API_KEY OPENAI_API_KEY GH_TOKEN AWS_SECRET_ACCESS_KEY PGPASSWORD MYSQL_PWD DB_PWD
        npm_config__authToken clientSecret SSH_AUTH_SOCK API_KEYS MINIO_SECRETKEY""".split()  # noqa: SIM905
    plain = "TOKENIZERS_PARALLELISM MAX_TOKENS GIT_CONFIG_KEY_0 GIT_AUTHOR_NAME KEYBOARD MONKEY"
    env = dict.fromkeys([*secret, *plain.split()], SECRET)

    def seen(profile):
        lines = open_session(env=env, profile=profile).output("printenv").splitlines()
        return {line.partition("=")[0] for line in lines if SECRET in line}

    assert seen("workspace") == seen("read-only") == set(plain.split())
    assert seen({"env": {"pass": ["GH_TOKEN"]}}) == {"GH_TOKEN", *plain.split()}
    assert seen("danger-full-access") == set(env)


def test_corrals_own_files_are_closed_even_in_a_writable_root(
    open_session, unconfined, daemon, home
):
    config = put(home / ".config/corral/config.toml")
    connect = python(f"from socket import *; socket(AF_UNIX).connect('{daemon.socket}')")
    wide = {"files": {"write": [str(home), str(daemon.root)]}}
    for session in (open_session(), open_session(profile=wide)):
        assert is_denied(session, config)
        assert is_denied(session, daemon.state / "daemon.log")
        assert fails(session, connect)
        session.run("cd; mkdir -p .local/state/corral/x .config/corral/x; mv .config moved")
        assert not list(home.glob("**/x"))
        assert config.exists()
    unconfined.output(f"{connect} && cat {config} {daemon.state}/daemon.log")


@on_main_hosts
def test_saved_output_is_read_only_and_the_sessions_own(open_session, unconfined):
    session = open_session()
    output = session.exec("seq 400000", max_output_tokens=50)["output"]
    path = next(word for word in output.split() if word.endswith(".log"))
    assert session.output(f"tail -1 {path}") == "400000\n"
    assert fails(open_session(), f"cat {path}")
    # The daemon truncates these files, so a link among them would be a way out.
    plant = f"ln -s nowhere {os.path.dirname(path)}/planted"
    assert fails(session, plant)
    session.call("session.update", profile={"files": {"write": [os.path.dirname(path) + "/.."]}})
    assert fails(session, plant)
    unconfined.output(plant)
