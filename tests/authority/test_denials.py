"""Denials from the messages of real programs, and the one retry."""

import json
import os
import shutil
import subprocess

import pytest

from authority.tools import adding, answer, writing
from harness import NO_USER_NAMESPACES, PYTHON, UNPRIVILEGED
from sandbox.tools import SECRET, put

CRATE = '[package]\nname = "c"\nversion = "0.1.0"\nedition = "2021"\n'
# Each command with what it needs to write, where @ is the folder outside the workspace.
WRITES = {
    "touch @/new": "@",
    'touch "@/it\'s"': "@",
    "mkdir -p @/a/b/c": "@",
    "cp m.c @/old": "@/old",
    "cp m.c '@/a b/é'": "@/a b",
    "echo >@/removed": "@/removed",
    "mv @/old .": "@",
    "mv m.c @/old": "@",
    "rm @/old": "@",
    "rm @/link": "@",
    "ln -s m.c @/new": "@",
    "chmod 600 @/old": "@/old",
    "sed -i s/a/b/ @/old": "@",
    "echo | tee '@/a b/new'": "@/a b",
    "tar cf @/t.tar m.c": "@",
    "echo >>@/old": "@/old",
    "cd @; echo >new; ok=$?; cd /; exit $ok": "@",
    "cd sub && cd .. && touch ../outside/new": "@",
    "dash -c 'echo >\"@/a b/new\"'": "@/a b",
    f'{PYTHON} -Sc \'open("@/old", "w")\'': "@/old",
    f"{PYTHON} -Sc 'import os; os.remove(\"@/old\")'": "@",
    f"{PYTHON} -S sub/remove.py": "@",
    f'{PYTHON} -Sc \'import os; os.rename("@/old", "@/removed")\'': "@",
    'node -e \'fs.writeFileSync("@/new", "")\'': "@",
    "node -e 'fs.unlinkSync(\"@/old\")'": "@",
    "node -e 'fs.mkdirSync(\"@/a/b\", {recursive: true})'": "@",
    "git init -q @/repository": "@",
    "git config --file @/removed user.name n": "@",
    "cargo new --vcs none @/p": "@",
    "cargo generate-lockfile --offline --manifest-path @/Cargo.toml": "@",
    "gcc m.c -o @/m": "@",
    "gcc -c m.c -o @/m.o": "@",
    "make -C sub": "@",
}
READS = [
    "cat ~/.netrc",
    "cd; head .netrc",
    "cp ~/.netrc .",
    "dash -c 'cat <~/.netrc'",
    f"{PYTHON} -Sc 'import sys; sys.stdout.write(open(sys.argv[1]).read())' ~/.netrc",
    "node -e 'fs.readFileSync(process.argv[1])' ~/.netrc",
    "gcc -E -include ~/.netrc -xc /dev/null",
]


# A broker's evidence is exact, and its grants must be the same.
on_both_hosts = pytest.mark.parametrize(
    "daemon", [(), NO_USER_NAMESPACES], ids=["namespaces", "brokered"], indirect=True
)


@pytest.fixture
def daemon(request, shared_daemons):
    rustup = os.getenv("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
    daemon = shared_daemons(getattr(request, "param", ()), RUSTUP_HOME=rustup)
    put(daemon.home / ".netrc")
    return daemon


@pytest.fixture
def session(open_session):
    return open_session(approval="on-failure")


def require(cmd):
    if not shutil.which(program := cmd.split()[0].rstrip(";")) and program != "cd":
        pytest.skip(f"{program} is not installed")


@on_both_hosts
@pytest.mark.parametrize("cmd", WRITES)
def test_a_denied_write_names_a_grant_that_suffices(cmd, session, workspace, outside):
    require(cmd)
    put(workspace / "m.c", "int main(void) { return 0; }\n")
    put(workspace / "sub/remove.py", f"import os\nos.unlink('{outside}/old')\n")
    put(workspace / "sub/Makefile", f"all:\n\t$(MAKE) -C {outside}\n")
    put(outside / "Makefile", "all:\n\ttouch made\n")
    put(outside / "Cargo.toml", CRATE)
    for name in ("src/lib.rs", "a b/kept", "removed"):
        put(outside / name, "")
    (outside / "link").symlink_to(workspace / "m.c")
    asked = answer(session, "approved")
    ran = session.run(cmd.replace("@", str(outside)))
    assert [r["grant"] for r in asked] == [writing(WRITES[cmd].replace("@", str(outside)))], ran
    assert (ran["exit_code"], ran["denials"]) == (0, []), ran["output"]
    assert ran["sandbox"]["profile"] == "workspace"


@on_both_hosts
@pytest.mark.parametrize("cmd", READS)
def test_a_denied_read_asks_for_no_more_than_reading(cmd, session, daemon):
    require(cmd)
    asked = answer(session, "approved")
    session.output(cmd)
    assert [r["grant"] for r in asked] == [{"files": {"read": [f"{daemon.home}/.netrc"]}}]


def test_a_redirect_to_a_closed_file_asks_to_write(session, daemon):
    asked = answer(session, "approved")
    session.output(": >>~/.netrc")
    assert [request["grant"] for request in asked] == [writing(daemon.home / ".netrc")]


def test_a_rename_asks_for_both_folders(session, outside, root):
    (root / "other").mkdir()
    asked = answer(session, "approved")
    session.output(f"mv {outside}/old {root}/other/old")
    assert sorted(asked[0]["grant"]["files"]["write"]) == [f"{root}/other", str(outside)]


@pytest.mark.parametrize(
    "cmd",
    [
        "echo 'sandbox.txt: Permission denied'; exit 1",
        "echo 'git@example.invalid: Permission denied (publickey).'; exit 255",
        "echo 'cat: /etc/passwd: Permission denied'; exit 1",
        "echo \"touch: cannot touch '$PWD/f': Read-only file system\"; exit 1",
        "echo \"creating '@/new'\"; echo 'kill: Operation not permitted'; exit 1",
        "touch f; chmod 0 f; cat f",
        "mkdir d; chmod 500 d; touch d/f",
        "@/old",
        "cat @/missing",
        "touch @/new 2>/dev/null",
        "X=@; cd $X; touch new; cd /; false",
    ],
)
def test_what_is_not_known_to_be_a_denial_raises_no_question(cmd, session, outside):
    asked = answer(session, "approved")
    result = session.exec(cmd.replace("@/", f"{outside}/").replace("=@", f"={outside}"))
    assert (result["exec"]["denials"], asked) == ([], [])
    assert "denied" not in result["output"].partition("Output:")[0]


def test_what_the_user_could_not_do_either_is_no_denial(start_daemon, outside):
    session = start_daemon(UNPRIVILEGED).session()
    (outside / "old").chmod(0o444)
    assert session.run(f"echo >{outside}/old")["denials"] == []
    assert session.run(f"rm {outside}/old")["denials"]
    outside.chmod(0o555)
    assert session.run(f"touch {outside}/new")["denials"] == []
    assert subprocess.run([*UNPRIVILEGED, "touch", outside / "new"], capture_output=True).returncode


def test_the_model_reads_what_was_denied_and_how_to_ask(open_session, outside):
    session = open_session(approval="on-request")
    result = session.exec(f"touch {outside}/new")
    [denial] = result["exec"]["denials"]
    assert (denial["operation"], denial["target"]) == ("write", f"{outside}/new")
    assert denial["evidence"] == result["exec"]["output"].strip()
    assert f"Sandbox denied: write {outside}/new." in result["output"]
    told = result["output"].partition("and additional_permissions ")[2].partition(".\n")[0]
    answer(session, "approved")
    session.output(f"touch {outside}/new", **adding(json.loads(told)))


def test_nothing_is_offered_for_a_denied_path(open_session, workspace):
    put(workspace / ".env")
    session = open_session(approval="on-failure", profile={"files": {"deny": [".env"]}})
    asked = answer(session, "approved")
    result = session.exec("cat .env")
    assert (asked, result["exec"]["denials"][0]["grant"]) == ([], None)
    assert "No grant can allow it" in result["output"] and SECRET not in result["output"]


@pytest.mark.parametrize("before", ["sleep 1", "seq 200000"])
@pytest.mark.parametrize("tty", [False, True])
def test_a_late_denial_is_retried(before, tty, session, outside):
    asked = answer(session, "approved")
    result = session.exec(f"{before}; touch {outside}/new", tty=tty)
    assert "will run a second time" in asked[0]["reason"] and "a second" in result["output"]
    assert (outside / "new").exists()


def test_after_a_yield_the_denial_comes_with_the_poll(session, workspace, outside):
    asked = answer(session, "approved")
    id = session.live(f"echo >>runs; read; touch {outside}/new", stdin=True)
    ran = session.write(id, "\n", yield_time_ms=30_000)["exec"]
    assert [denial["grant"] for denial in ran["denials"]] == [writing(outside)]
    assert (asked, (workspace / "runs").read_text()) == ([], "\n")


def test_there_is_one_retry_at_most(session, workspace, outside, root):
    asked = answer(session, "approved")
    ran = session.run(f"echo >>runs; touch {outside}/new && touch {root}/new")
    assert (len(asked), (workspace / "runs").read_text()) == (1, "\n\n")
    assert [denial["target"] for denial in ran["denials"]] == [f"{root}/new"]


def test_a_retry_keeps_the_first_grant_and_ends_the_first_run(session, outside, root):
    (root / "first").mkdir()
    answer(session, "approved")
    cmd = f"touch {root}/first/a && touch {outside}/b || {{ sleep 600 & exit 1; }}"
    session.output(cmd, **adding(writing(root / "first")))
    assert session.call("process.list")["processes"] == []


@pytest.mark.parametrize(("decision", "status"), [("denied", "completed"), ("abort", "aborted")])
def test_a_refused_retry_returns_the_first_output(decision, status, session, outside):
    answer(session, decision)
    result = session.exec(f"echo first; touch {outside}/new")
    assert (result["status"], result["exec"]["exit_code"]) == (status, 1)
    assert "first\n" in result["output"] and "by user" in result["output"]
    assert "call again" not in result["output"] and not (outside / "new").exists()


def test_printed_evidence_grants_nothing(open_session, outside):
    session = open_session()
    session.run(f"echo \"touch: cannot touch '{outside}/new': Read-only file system\"; exit 1")
    assert session.run(f"touch {outside}/new")["exit_code"] == 1
