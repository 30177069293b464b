"""The user's untracked `.env` files read as copies with stand-ins."""

import errno
import secrets

import pytest

from corral_daemon.local.workspace.protection.entries import Permissions
from git.helpers import clean
from patch.helpers import applied, apply, update
from sandbox.tools import fails, put

VALUE = secrets.token_hex(20)
TEXT = f"PORT=3000\nAPI_TOKEN={VALUE}\n"
WRITES = (
    "echo X=1 >>a/.env",
    "cp copy a/.env",
    "mv copy a/.env",
    "sed -i s/3/4/ a/.env",
    "rm a/.env",
)


def reads_real(session, name):
    output = session.output(f"cat {name}")
    assert "PORT=3000\nAPI_TOKEN=" in output
    return VALUE in output


def test_which_files_have_stand_ins(repository, host, open_session):
    hidden, shown = [".env", "a/b/.env.local", "a/prod.env"], [".env.example", "tracked/.env"]
    hidden += (".gemini/.env", "web/.vscode/debug.env", ".env~", ".envrc.local")
    hidden += (".flaskenv", "a/.dev.vars")
    for name in hidden + shown:
        put(repository / name, TEXT)
    host("git add tracked")
    for profile in ("workspace", "read-only"):
        session = open_session(profile=profile)
        assert [name for name in hidden + shown if reads_real(session, name)] == shown
    put(repository / "later/.env", TEXT)
    host("git rm -q --cached tracked/.env")
    assert not any(reads_real(session, name) for name in ("later/.env", "tracked/.env"))
    assert reads_real(open_session(profile="danger-full-access"), ".env")


def test_a_projects_settings_for_a_registry_lose_only_their_tokens(session, workspace):
    files = {
        ".npmrc": ("ignore-scripts=true\n", f"//npm.example.invalid/:_authToken={VALUE}\n"),
        "a/.yarnrc.yml": (f"plugins:\n  - checksum: {VALUE[::-1]}\n", f"npmAuthToken: {VALUE}\n"),
        "a/b/.pypirc": ("[pypi]\nusername = __token__\n", f"password = {VALUE}\n"),
    }
    for name, (plain, secret) in files.items():
        real = put(workspace / name, plain + secret)
        seen = session.output(f"cat {name}")
        assert seen.startswith(plain) and VALUE not in seen
        assert fails(session, f"echo x >>{name}") and real.read_text() == plain + secret
    put(workspace / "c/.npmrc", "_authToken=${TOKEN}\n")
    clean(session, "grep -q TOKEN c/.npmrc && echo fund=false >>c/.npmrc")


def test_beside_a_workspace_that_is_part_of_a_repository(repository, open_session):
    put(repository / "other/.env", TEXT)
    (repository / "part").mkdir()
    assert not reads_real(open_session(repository / "part"), "../other/.env")


def test_what_a_command_made_is_its_own_until_the_user_edits_it(start_daemon, workspace):
    daemon = start_daemon()
    daemon.session().output(f"printf '{TEXT}' >.env")
    daemon.session().output("echo MORE=1 >>.env")
    daemon.stop()
    session = start_daemon().session()
    assert reads_real(session, ".env")
    session.live("while :; do echo serving; sleep 0.01; done")
    (workspace / ".env").write_text(f"{TEXT}MINE=1\n")
    assert not reads_real(session, ".env")


def test_the_real_file_stays_and_one_grant_opens_it(session, workspace):
    real = put(workspace / "a/.env", TEXT)
    grant = {"files": {"write": [str(real)]}}
    for script in WRITES:
        denials = session.run(f"cat a/.env >copy; {script}")["denials"]
        assert [denial["grant"] for denial in denials] == [grant], script
    assert [denial["grant"] for denial in session.run("mv a b")["denials"]] == [grant]
    session.call("session.update", approval="never")
    result = apply(session, update("a/.env", "@@", "-PORT=3000", "+PORT=1"))
    assert result["patch"]["denials"][0]["grant"] == grant and VALUE not in str(result)
    assert real.read_text() == TEXT

    session.call("session.grant", grant={"files": {"read": [str(real)]}})
    assert reads_real(session, "a/.env") and fails(session, WRITES[0])
    session.call("session.grant", grant=grant)
    clean(session, "echo X=1 >>a/.env")
    assert real.read_text() == f"{TEXT}X=1\n"
    applied(session, update("a/.env", "@@", "-X=1", "+X=2"))
    for script in WRITES:
        clean(session, f"cat a/.env >copy; {script}")
    clean(session, "mv a b")


def test_an_edit_under_a_grant_does_not_open_it_for_others(open_session, workspace):
    put(workspace / ".env", TEXT)
    clean(open_session(profile={"files": {"write": [".env"]}}), "echo X=1 >>.env")
    assert not reads_real(open_session(), ".env")


def test_a_stand_in_is_not_committed(repository, host, open_session, root):
    real = put(repository / "a b/.env", TEXT)
    put(root / "home/.config/git/ignore", "ignored\n")
    session = open_session()
    clean(session, "touch new ignored; git add -A; git commit -qm all")
    clean(session, "touch other; git stash -qu; git stash pop -q")
    ran = session.run("git add -f 'a b/.env'")
    assert ran["exit_code"] and "stand-ins" in ran["denials"][0]["evidence"]
    assert host("git ls-files").split() == ["file", "new"] and real.read_text() == TEXT


@pytest.mark.parametrize("folder", [".", "a"])
def test_a_commands_own_repository_does_not_uncover_it(folder, open_session, workspace):
    put(workspace / folder / ".env", TEXT)
    session = open_session()
    session.output(f"cd {folder}; git init -q; git add -f .env")
    assert not reads_real(session, f"{folder}/.env")
    assert not reads_real(open_session(workspace / folder), ".env")


def test_locking_a_folder_uncovers_nothing_in_it(open_session, workspace):
    names = ("a/b/.env", "a/b/named", "a/b/matched.pem")
    for name in (*names, "a/b/open"):
        put(workspace / name, TEXT)
    profile = {"files": {"deny": ["a/b/named", "**/*.pem"]}}
    session = open_session(profile=profile)
    for lock in ("chmod 0 a/b a", "chmod 600 a/b", "chmod 100 a/b a"):
        for reader in (lambda: session, lambda: open_session(profile=profile)):
            session.output(lock)
            ran = reader().run(f"chmod 755 a a/b; cat a/b/open {' '.join(names)}")
            assert ran["output"].count(VALUE) == 1, lock


def test_a_folder_that_is_locked_again_and_again_is_not_passed_over(tmp_path):
    def refused():
        raise PermissionError(errno.EACCES, "refused")

    def locked_again():
        tmp_path.chmod(0)
        refused()

    permissions, path = Permissions(str(tmp_path)), f"{tmp_path}/.env"
    with pytest.raises(PermissionError):
        permissions.attempt(path, refused)
    with pytest.raises(RuntimeError, match="keeps locking"):
        permissions.attempt(path, locked_again)
    permissions.take_back()
    tmp_path.chmod(0o700)


def test_a_link_does_not_get_a_secret_copied_into_the_ignore_list(
    repository, host, open_session, root
):
    put(repository / ".env", TEXT)
    put(repository / "git/ignore", "mine\n")
    put(root / "home/private/ignore", VALUE)
    host("git config core.excludesfile git/ignore")
    listing = 'cat "$(git config core.excludesfile)"'
    session = open_session()
    assert "mine" in session.output(listing)
    session.output(f"rm -r git; ln -s {root}/home/private git")
    assert open_session().output(listing).split() == ["/.env"]


def test_no_diff_shows_the_real_values(session, workspace):
    since = session.call("checkpoint.create")["checkpoint"]
    put(workspace / "a/.env", TEXT)
    added = session.call("checkpoint.create")["checkpoint"]
    results = [session.call("checkpoint.diff", since=since)]
    (workspace / "a/.env").unlink()
    results.append(session.call("checkpoint.diff", since=added))
    assert all(result["omitted"] and VALUE not in str(result) for result in results)
