"""The private home: what is closed there, and all that goes on working."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import RpcError, until
from sandbox.tools import (
    SECRET,
    folder_in,
    installation,
    is_denied,
    link,
    on_hosts,
    on_main_hosts,
    put,
    replace,
    script,
)

on_both_tiers = on_hosts("user", "brokered")
TOKEN = "npm_" + "a1B2c3" * 6
PERSONAL = [
    *(".bashrc", ".zshenv", ".profile", ".bash_history", ".claude.json", "notes.txt"),
    *(".codex/shell_snapshots/1.sh", ".config/tool/state", ".local/share/tool/db"),
    *("projects/other/.env", "projects/notes", ".cargo/credentials.toml", ".cache/tool/entry"),
]


@pytest.fixture
def workspace(home):
    (home / "projects/mine").mkdir(parents=True)
    return home / "projects/mine"


def readable(session, *paths):
    """By the kernel, with which `policy explain` must agree."""
    loop = f"for p in {' '.join(map(str, paths))}; do cat $p >/dev/null 2>&1 && echo $p; done; true"
    found = session.output(loop).split()
    for path in map(str, paths):
        told = session.call("policy.explain", operation="read", target=path)
        assert (told["allowed"] and not told["private"]) == (path in found), told
    return found


@on_main_hosts
def test_personal_files_are_closed(open_session, unconfined, home, root):
    paths = [put(home / name) for name in PERSONAL]
    paths += [put(root / "runtime/containers/auth.json"), put(root / "xdg/tool/state")]
    env = {"XDG_RUNTIME_DIR": f"{root}/runtime", "XDG_CONFIG_HOME": f"{root}/xdg"}
    cat = f"cat {' '.join(map(str, paths))}"
    for profile in ("workspace", "read-only"):
        session = open_session(env=env, profile=profile)
        output = session.run(f"{cat}; ls {home}/projects/other")["output"]
        assert output.count("Permission denied") == len(paths) + 1
        assert SECRET not in output + session.run(f"grep -rs canary {root}")["output"]
    assert unconfined.output(cat) == SECRET * len(paths)


@on_both_tiers
def test_one_grant_opens_what_was_denied(open_session, home):
    notes, other = put(home / "documents/notes"), put(home / "documents/other")
    session = open_session()
    [denial] = session.run("cat ~/documents/notes")["denials"]
    assert (denial["target"], denial["grant"]) == (str(notes), {"files": {"read": [str(notes)]}})
    session.call("session.grant", grant=denial["grant"])
    assert session.output("cat ~/documents/notes") == SECRET
    assert readable(session, notes, other) == [str(notes)]


@on_both_tiers
def test_a_grant_opens_a_dotfile_behind_its_link(open_session, home):
    link(home / ".config/tool/config", put(home / "dotfiles/tool"))
    session = open_session()
    [denial] = session.run("cat ~/.config/tool/config")["denials"]
    session.call("session.grant", grant=denial["grant"])
    assert session.output("cat ~/.config/tool/config") == SECRET


@on_both_tiers
def test_a_profile_opens_one_path_or_the_whole_home(open_session, home):
    notes, rc, key = put(home / "notes"), put(home / ".bashrc"), put(home / ".ssh/id_rsa")
    one = open_session(profile={"files": {"also_read": ["~/notes"]}})
    assert readable(one, notes, rc, key, "/etc/group") == [str(notes), "/etc/group"]
    granted = open_session()
    granted.call("session.grant", grant={"files": {"read": ["/"]}})
    for session in (granted, open_session(profile={"files": {"read": ["/"]}})):
        assert readable(session, notes, rc, key) == [str(notes), str(rc)]


@on_both_tiers
def test_the_accounts_home_is_closed_when_home_is_elsewhere(open_session, daemon):
    diary = put(daemon.home / "diary")
    assert is_denied(open_session(), diary)


@on_main_hosts
def test_settings_work_without_their_secrets(open_session, home):
    plain = "ignore-scripts=true\n@acme:registry=https://npm.example.invalid/\n"
    text = f"{plain}//npm.example.invalid/:_authToken={TOKEN}\n"
    real = put(home / ".npmrc", text)
    for files in ({}, {"read": ["/"]}):
        session = open_session(profile={"files": files})
        seen = session.output("cp ~/.npmrc copied && cat copied")
        assert seen.startswith(plain) and TOKEN not in seen
    ran = session.run("echo x >>~/.npmrc")
    assert [(d["operation"], d["target"]) for d in ran["denials"]] == [("write", str(real))]
    assert real.read_text() == text
    session.call("session.grant", grant={"files": {"read": [str(real)]}})
    assert session.output("cat ~/.npmrc") == text


@on_both_tiers
def test_settings_follow_the_hosts_edits(session, home):
    session.output("true")
    path = put(home / ".config/pip/pip.conf", "one")
    assert session.output("cat ~/.config/pip/pip.conf") == "one"
    path.write_text("two")
    assert session.output("cat ~/.config/pip/pip.conf") == "two"
    replace(path, "three")
    assert session.output("cat ~/.config/pip/pip.conf") == "three"


@on_both_tiers
def test_other_changes_to_the_home_keep_the_view(open_session, home):
    session = open_session()

    def keeps_its_keeper():
        keeper = session.output("echo $PPID")
        replace(home / ".bash_history")
        return session.output("echo $PPID") == keeper

    until(keeps_its_keeper)  # Another test's new scratch folder does renew the view.
    assert is_denied(session, "~/.bash_history")


@on_both_tiers
def test_git_reads_its_includes_through_a_dotfiles_repository(open_session, home, repository):
    settings = """[include]\npath = .gitconfig.local\n[core]\nexcludesFile = ~/.ignored
        [includeIf "gitdir:~/projects/"]\npath = ~/dotfiles/work\n"""
    link(home / ".gitconfig", put(home / "dotfiles/gitconfig", settings))
    put(home / ".gitconfig.local", f"[user]\nname = Local\n[github]\ntoken = {TOKEN}\n")
    put(home / "dotfiles/work", "[user]\nemail = work@example.invalid\n")
    link(home / ".ignored", put(home / "dotfiles/ignored", "*.log\n"))
    other = put(home / "dotfiles/bashrc")
    session = open_session()
    output = session.output(
        "touch a.log; git status -s; git config user.name; git config user.email"
    )
    assert output == "Local\nwork@example.invalid\n"
    assert TOKEN not in session.output("git config -l")
    assert not readable(session, other)


@on_both_tiers
def test_searches_of_parent_folders_work(open_session, home, workspace):
    put(home / ".editorconfig", "root = true\n")
    put(home / "projects/package.json", '{"type": "module"}')
    put(home / "projects/pyproject.toml", "[tool.ruff.lint]\nselect = ['E501']\n")
    put(home / "projects/.npmrc", f"fund=false\n_authToken={TOKEN}\n")
    put(workspace / "a.js", "console.log(typeof require)")
    put(workspace / "a.py", "import os\n")
    session = open_session()
    output = session.output("cat ../../.editorconfig; node a.js; ruff check -qn a.py; ls ..")
    assert output == "root = true\nundefined\nmine\npackage.json\npyproject.toml\n"
    seen = session.output("cat ../.npmrc")
    assert "fund=false" in seen and TOKEN not in seen


@on_both_tiers
def test_a_subfolder_reads_its_repository(open_session, repository):
    (repository / "part").mkdir()
    assert open_session(repository / "part").output("git status -s; cat ../notes") == "notes\n"


@on_main_hosts
def test_toolchains_on_path_run_without_what_lies_beside_them(with_path, home):
    programs = installation(home / "sdk/unknown-1.0")
    put(programs / "../etc/npmrc", f"prefix=/x\n_authToken={TOKEN}\n")
    link(home / "sdk/current", "unknown-1.0")
    link(home / ".local/bin/linked", installation(home / ".local/share/linked") / "tool")
    (home / "shells").mkdir()
    script(home / "bin/scripted", interpreter=shutil.copy("/bin/sh", home / "shells"))
    script(home / "bin/wrapped", f'exec "{installation(home / "opt/wrapped")}/tool"')
    script(home / "loose")
    link(home / "bin/diary", put(home / "diary"))
    beside = ["sdk/unknown-1.0/credentials.json", "sdk/unknown-1.0/.env", "sdk/notes", "bin/.env"]
    beside += [".bashrc", ".local/share/tool/db", "shells/history", "lib/personal"]
    closed = [home / "diary", *(put(home / name) for name in beside)]
    session = with_path(home / "sdk/current/bin", home / ".local/bin", home / "bin", home)
    assert session.output("tool; linked; scripted; wrapped; loose") == "ran\n" * 5
    assert not readable(session, *closed)
    seen = session.output("cat ~/sdk/current/etc/npmrc")
    assert "prefix=/x" in seen and TOKEN not in seen


@on_both_tiers
def test_a_program_in_the_home_runs_if_the_client_names_it(open_session, daemon, home, workspace):
    program = installation(home / "tools/one") / "tool"
    with pytest.raises(RpcError, match=f"home is private.*{program}"):
        open_session().start(str(program))
    env = {**daemon.env, "HOME": str(home), "CORRAL_SOCKET": str(daemon.socket)}
    assert daemon.cli("run", "--", program, cwd=workspace, env=env).stdout == "ran\n"


@on_both_tiers
def test_variables_lead_to_toolchains(open_session, home):
    installation(home / "jdk")
    put(home / "moved/rustup/toolchains/stable/version", "ran\n")
    put(home / "code/library/module.py", "print('ran')")
    env = {
        "JAVA_HOME": f"{home}/jdk",
        "RUSTUP_HOME": f"{home}/moved/rustup",
        "PYTHONPATH": f"{home}/code/library",
        "NOTES_DIR": f"{home}/notes",
    }
    closed = [put(home / "code/library/.env"), put(home / "notes/diary")]
    session = open_session(env=env)
    uses = "$JAVA_HOME/bin/tool; cat $RUSTUP_HOME/*/*/version; python -Bc 'import module'"
    assert session.output(uses) == "ran\n" * 3
    assert not readable(session, *closed)


@on_both_tiers
def test_a_venv_finds_its_python_in_the_home(open_session, home, workspace):
    prefix = home / "built/python"
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath(sys.executable), prefix / "bin/python3")
    library = os.path.dirname(os.__file__)
    (prefix / "lib" / os.path.basename(library)).mkdir(parents=True)
    for name in os.listdir(library):
        link(prefix / "lib" / os.path.basename(library) / name, f"{library}/{name}")
    venv = [prefix / "bin/python3", "-m", "venv", "--without-pip", workspace / ".venv"]
    subprocess.run(venv, check=True)
    output = open_session().output(".venv/bin/python -c 'import sys; print(sys.base_prefix)'")
    assert output == f"{prefix}\n"


PLANT = """
mkdir -p {0}/bin {0}/lib/python3/site-packages && cd {0} && ln -s {1}/program bin/link &&
ln -s {1}/program bin/python && echo 'home = {1}' >pyvenv.cfg && ln -s {1} other &&
echo '#!{1}/program' >bin/script && chmod +x bin/script && echo {1} >lib/python3/site-packages/a.pth
"""


@on_both_tiers
def test_what_a_command_wrote_opens_nothing_later(with_path, home, workspace):
    program = script(home / "private/program")
    with_path().output(PLANT.format(".venv", program.parent))
    (home / "elsewhere").mkdir()
    for cwd in (workspace, home / "elsewhere"):
        session = with_path(workspace / ".venv/bin", workspace / ".venv/other", cwd=cwd)
        assert not readable(session, program)
    subprocess.run(PLANT.format(home / "users", program.parent), shell=True, check=True)
    assert readable(with_path(home / "users/bin"), program)


@on_both_tiers
def test_a_login_shell_gets_the_users_variables_and_runs_no_commands_program(
    with_path, home, workspace
):
    put(home / ".profile", ". ~/.bashrc\n")
    put(home / ".bashrc", 'export FROM_LOGIN=yes PLANTED="$(planted 2>&-)"\n')
    script(workspace / "bin/planted", f"cat {put(home / 'diary')}")
    session = with_path(workspace / "bin", env={"SHELL": "/bin/bash"})
    assert session.output('echo "$FROM_LOGIN $PLANTED"', login=True) == "yes \n"
    assert is_denied(session, "~/.bashrc")


@on_both_tiers
def test_a_home_under_tmp_is_like_any_other(open_session):
    with folder_in("/tmp") as home:
        put(home / ".gitconfig", "[user]\nname = Someone\n")
        closed = put(home / ".bashrc")
        (home / "project").mkdir()
        session = open_session(home / "project", env={"HOME": str(home)})
        assert session.output("touch made; git config user.name") == "Someone\n"
        assert is_denied(session, closed)
