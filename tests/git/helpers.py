from pathlib import Path

import pytest

CURRENT_GIT = Path(__file__).parents[2] / "build/current-git/bin"


def on_hosts(*names):
    return pytest.mark.parametrize("kind_of_host", names)


on_both_tiers = on_hosts("user", "brokered")
with_a_current_git = on_hosts("root", "brokered-root")


def clean(session, script, **arguments):
    """The output of a script that succeeds and is denied nothing."""
    ran = session.run(f"set -e; {script}", **arguments)
    assert (ran["exit_code"], ran["denials"]) == (0, []), ran
    return ran["output"].strip()


def commit(name):
    return f"echo {name} >{name}; git add {name}; git commit -qm {name}"


def refused(ran):
    """The evidence for each denial, by the name of its path within the git folder."""
    denials = reversed(ran["denials"])
    return {d["target"].partition(".git")[2].lstrip("/"): d["evidence"] for d in denials}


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
