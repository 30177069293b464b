"""Toolchains in the host's /tmp: what the client's PATH leads to runs, and nothing else shows."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import until
from sandbox.tools import (
    SECRET,
    fails,
    folder_in,
    installation,
    link,
    on_hosts,
    on_main_hosts,
    put,
    python,
    script,
)

on_both_tiers = on_hosts("root", "brokered")
VERSION = f"python{sysconfig.get_python_version()}"


@pytest.fixture
def tmp():
    with folder_in("/tmp") as folder:
        put(folder / "private/secret")
        yield folder


def reads(session, path):
    """By the kernel, with which `policy explain` must agree."""
    told = session.call("policy.explain", operation="read", target=str(path))
    succeeded = not fails(session, f"cat {path}")
    assert (told["allowed"] and not told["private"]) == succeeded, told
    return succeeded


def shown(session, tmp):
    rules = session.call("policy.show")["rules"]
    opened = [rule for rule in rules if rule["key"] == "files.read"]
    found = [Path(rule["value"]) for rule in opened if "toolchain" in rule["origin"]]
    return sorted(str(path.relative_to(tmp)) for path in found if path.is_relative_to(tmp))


def copy_python(prefix):
    """A second installation of this interpreter."""
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath(sys.executable), prefix / "bin/python3")
    shutil.copytree(
        sysconfig.get_path("stdlib"),
        prefix / "lib" / VERSION,
        ignore=shutil.ignore_patterns(
            "site-packages", "test", "config-*", "*.opt-?.pyc", "idlelib"
        ),
    )
    return prefix / "bin/python3"


@pytest.mark.parametrize("profile", ["workspace", "read-only"])
@pytest.mark.parametrize("parent", ["/tmp", "/dev/shm"])
@on_both_tiers
def test_an_installation_runs_and_cannot_be_changed(parent, profile, with_path, open_session):
    with folder_in(parent) as top:
        secret, programs = put(top / "secret"), installation(top / "sdk")
        session = with_path(programs, profile=profile)
        assert session.output("tool" if parent == "/tmp" else f"sh {programs}/tool") == "ran\n"
        assert shown(session, top) == ["sdk"]
        assert reads(session, programs / "tool") and not reads(session, secret)
        assert fails(session, f"touch {programs}/new") and fails(session, f"rm {programs}/tool")
        assert not session.call("policy.explain", operation="write", target=f"{programs}/tool")[
            "allowed"
        ]
        assert not reads(open_session(), programs / "tool")
        assert not fails(with_path(profile="danger-full-access"), f"cat {secret} > {programs}/new")


@pytest.mark.parametrize("options", [[], ["--copies"]])
@on_both_tiers
def test_a_venv_finds_its_base_python_and_its_editable_projects(options, tmp, with_path):
    base, venv = copy_python(tmp / "python"), tmp / "venv"
    subprocess.run([base, "-m", "venv", "--without-pip", *options, venv], check=True)
    packages = venv / "lib" / VERSION / "site-packages"
    put(tmp / "by-path/src/first.py", "")
    put(packages / "first.pth", f"{tmp}/by-path/src\n")
    put(tmp / "by hook/second.py", "")
    put(packages / "second.pth", f"import sys; sys.path.append('{tmp}/by hook')\n")
    for name, folder, editable in [("second", "by hook", True), ("copied", "private", False)]:
        origin = {"url": (tmp / folder).as_uri(), "dir_info": {"editable": editable}}
        put(packages / f"{name}-1.dist-info/direct_url.json", json.dumps(origin))
    put(packages / "broken-1.dist-info/direct_url.json", "[")
    session = with_path(venv / "bin", profile="read-only")
    source = "import first, second, os, sys; print(sys.prefix, os.__file__)"
    assert session.output(f"python -c '{source}'") == f"{venv} {tmp}/python/lib/{VERSION}/os.py\n"
    assert shown(session, tmp) == ["by hook", "by-path/src", "python", "venv"]


@on_both_tiers
def test_node_modules_show_without_the_project_around_them(tmp, with_path):
    modules = tmp / "project/node_modules"
    put(tmp / "project/package.json", "{}")
    put(modules / "other/index.js", "ran\n")
    script(modules / "tool/dist/cli.js", f"cat {modules}/other/index.js")
    link(modules / ".bin/tool", "../tool/dist/cli.js")
    session = with_path(modules / ".bin")
    assert session.output("tool") == "ran\n"
    assert shown(session, tmp) == ["project/node_modules"]


@on_both_tiers
def test_a_bare_folder_brings_its_link_targets_and_interpreters(tmp, with_path):
    link(tmp / "bin/tool", installation(tmp / "sdk") / "tool")
    link(tmp / "bin/lone", script(tmp / "private/lone"))
    (tmp / "shells").mkdir()
    script(tmp / "bin/scripted", interpreter=shutil.copy("/bin/sh", tmp / "shells"))
    link(tmp / "bin/folder", tmp / "private")
    link(tmp / "bin/loop", "loop")
    session = with_path(tmp / "bin")
    assert session.output("tool; lone; scripted") == "ran\n" * 3
    assert shown(session, tmp) == ["bin", "private/lone", "sdk", "shells/sh"]
    assert not reads(session, tmp / "bin/folder/secret")


@on_both_tiers
def test_links_on_the_way_stay_links(tmp, with_path):
    installation(tmp / "sdk-1.2")
    link(tmp / "current", link(tmp / "sdk-1", "sdk-1.2"))
    session = with_path(tmp / "current/bin")
    assert session.output(f"tool; readlink {tmp}/sdk-1") == "ran\nsdk-1.2\n"
    assert reads(session, tmp / "current/share/greeting")
    put(tmp / "draft").rename(tmp / "sdk-1")  # The next command gets a new view.
    assert not fails(session, f"{tmp}/sdk-1.2/bin/tool")


@on_both_tiers
def test_tmp_itself_a_home_and_corrals_folders_never_show(tmp, with_path):
    home = tmp / "home"
    script(home / ".local/bin/tool")
    put(home / ".local/lib/module")
    put(home / ".local/share/diary")
    link(home / ".local/bin/key", put(home / ".ssh/id_rsa"))
    link(home / ".local/bin/rules", put(home / ".config/corral/rules"))
    link(tmp / "up", "/tmp")
    output = re.search(r"/tmp/corral-[\w/.-]+\w", with_path().output("seq 100000"))[0]
    assert os.path.exists(output)
    on_path = [
        "/tmp",
        "/tmp/",
        f"{tmp}/..",
        tmp / "up",
        tmp,
        home,
        home / ".local/bin",
        Path(output).parent,
    ]
    session = with_path(*on_path, env={"HOME": str(home)})
    assert session.output("tool") == "ran\n"
    assert shown(session, tmp) == ["home/.local/bin", "home/.local/lib"]
    assert not reads(session, output)
    assert not reads(session, tmp / "private/secret") and not reads(session, home / ".ssh/id_rsa")


@pytest.mark.parametrize("part", ["", "sdk", "sdk/bin"])
@on_both_tiers
def test_what_others_can_write_does_not_show(part, tmp, with_path):
    programs = installation(tmp / "sdk")
    (tmp / part).chmod(0o777)
    assert shown(with_path(programs), tmp) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@on_both_tiers
def test_what_another_user_owns_does_not_show(tmp, with_path):
    theirs, ours = installation(tmp / "theirs"), installation(tmp / "ours")
    os.chown(tmp / "theirs", 4242, 4242)
    os.lchown(link(ours / "planted", tmp / "private/secret"), 4242, 4242)
    os.lchown(link(tmp / "planted", "private"), 4242, 4242)
    assert shown(with_path(theirs, ours, tmp / "planted"), tmp) == ["ours"]


PLANT = """
mkdir -p {0}/bin {0}/lib/python3/site-packages && cd {0} &&
ln -s {1}/secret bin/link && ln -s {1} other && echo 'home = {1}' > pyvenv.cfg &&
echo '#!{1}/secret' > bin/script && chmod +x bin/script &&
echo {1} > lib/python3/site-packages/a.pth
"""


@pytest.mark.parametrize("parent", ["/tmp", "/var/tmp"])
@on_both_tiers
def test_what_a_command_wrote_widens_no_later_session(parent, tmp, with_path):
    script(tmp / "private/python3")
    with folder_in(parent) as top:
        writing = {"files": {"write": [str(top)]}}
        with_path(profile=writing).output(PLANT.format(top, tmp / "private"))
        for settings in ({"cwd": top}, {"profile": writing}, {}):
            session = with_path(top / "bin", top / "other", **settings)
            assert shown(session, tmp) == []
            assert reads(session, top / "pyvenv.cfg")


@on_both_tiers
def test_the_same_files_do_widen_it_if_the_user_wrote_them(tmp, with_path):
    subprocess.run(PLANT.format(tmp / "venv", tmp / "private"), shell=True, check=True)
    assert reads(with_path(tmp / "venv/bin"), tmp / "private/secret")
    for settings in ({"cwd": tmp / "venv"}, {"profile": {"files": {"write": [f"{tmp}/venv"]}}}):
        assert "private" not in shown(with_path(tmp / "venv/bin", **settings), tmp)


@on_hosts("brokered")
def test_what_a_session_made_in_the_shared_tmp_does_not_show(tmp, with_path):
    made = Path(f"{tmp}-made")
    planter = with_path(made / "bin")
    planter.output(PLANT.format(made, tmp / "private"))
    assert (made / "pyvenv.cfg").exists()
    session = with_path(made / "bin", made / "other")
    assert not reads(session, tmp / "private/secret") and fails(session, f"cat {made}/pyvenv.cfg")
    planter.call("session.close")
    until(lambda: not made.exists())


@on_both_tiers
def test_deny_and_a_read_list_keep_their_meaning(tmp, with_path):
    programs, other = installation(tmp / "sdk"), installation(tmp / "other")
    link(programs / "link", tmp / "private/secret")
    denied = [f"{tmp}/sdk/share", f"{tmp}/other", f"{tmp}/private"]
    session = with_path(programs, other, profile={"files": {"deny": denied}})
    assert shown(session, tmp) == ["sdk"]
    for path in (tmp / "sdk/share/greeting", other / "tool", programs / "link"):
        assert not reads(session, path)
    listed = with_path(programs, profile={"files": {"read": ["/usr", "/etc"]}})
    assert not reads(listed, programs / "tool")
    assert reads(with_path(programs, profile={"files": {"read": ["/"]}}), tmp / "sdk/bin/tool")


@on_main_hosts
def test_the_sessions_tmp_and_sockets_work_and_the_hosts_sockets_do_not(tmp, with_path):
    session = with_path(installation(tmp / "sdk"), tmp / "other")
    own = f"{tmp}-socket"
    serve = (
        f"import socket; s = socket.socket(1); s.bind('{own}'); s.listen(); print('up'); input()"
    )
    session.read_until(session.start("sh", "-c", python(serve), stdin=True), b"up")

    def connects(path):
        return not fails(session, python(f"import socket; socket.socket(1).connect('{path}')"))

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{tmp}/sdk/socket")
        server.listen()
        assert connects(own) and not connects(tmp / "sdk/socket")
        (tmp / "sdk").rename(tmp / "old")  # The next command gets a new view.
        installation(tmp / "sdk")
        assert connects(own)
    assert session.output(f"echo {SECRET} > {tmp}-own; cat {tmp}-own") == f"{SECRET}\n"
