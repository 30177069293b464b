import pytest


def on_hosts(*names):
    return pytest.mark.parametrize("kind_of_host", names)


# On a brokered host there is no copy: each change is made, or refused, at once.
with_a_copy = on_hosts("root", "user")


def clean(session, script, **arguments):
    """The output of a script that succeeds, and of which everything reaches the host."""
    ran = session.run(f"set -e; {script}", **arguments)
    assert (ran["exit_code"], ran["denials"]) == (0, []), ran
    return ran["output"].strip()


def commit(name):
    return f"echo {name} >{name}; git add {name}; git commit -qm {name}"


def left_behind(ran):
    """Why each path was not carried to the host, by its name within the git folder."""
    notices = [denial for denial in ran["denials"] if denial["operation"] == "carry"]
    return {n["target"].partition(".git")[2].lstrip("/"): n["evidence"] for n in notices}


def refused(ran):
    """The paths in a git folder that were not carried, or that the broker kept from changing."""
    return [denial["target"].partition(".git")[2].lstrip("/") for denial in ran["denials"]]


def held(session, before, after="true"):
    """Runs `before`, then waits until the returned function is called to run `after` and exit."""
    id = session.start("bash", "-ec", f"{before}; echo up; read; {after}", stdin=True)
    session.read_until(id, b"up\n")

    def finish():
        session.call("process.write", process_id=id, data=b"\n")
        ended = session.call("process.wait", process_id=id)
        assert ended["exit_code"] == 0
        return ended

    return finish


# What both sides must agree on.
STATE = "git for-each-ref; cat $(git rev-parse --git-path HEAD); git status -s; git reflog --all"
