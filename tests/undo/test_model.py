"""Random commands, edits of the user's and restores, against a model of the tree."""

import itertools
import shlex
import subprocess

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from undo.tools import changes, mark, restore, tree

NAMES = st.lists(st.sampled_from(["a", "b", "c d"]), min_size=1, max_size=3).map("/".join)
OPERATIONS = [
    "printf {data} >{x}",
    "printf {data} >>{x}",
    "mkdir -p {x}",
    "mkdir -p {x} && printf {data} >{x}/a",
    "rm -r {x}",
    "mv -T {x} {y}",
    "cp -aT {x} {y}",
    "ln -sT nowhere-{data}/ {x}",
    "chmod 7{data}0 {x}",
]
SCRIPTS = st.lists(
    st.builds(
        lambda text, x, y, data: text.format(x=shlex.quote(x), y=shlex.quote(y), data=data),
        st.sampled_from(OPERATIONS),
        NAMES,
        NAMES,
        st.integers(0, 7),
    ),
    min_size=1,
    max_size=5,
).map("; ".join)
STEPS = st.one_of(
    st.tuples(st.just("command"), SCRIPTS),
    st.tuples(st.just("command"), SCRIPTS),
    st.tuples(st.just("user"), SCRIPTS),
    st.tuples(st.just("restore"), st.integers(0, 100)),
    st.tuples(st.just("copy"), st.integers(0, 100)),
)
_numbers = itertools.count()


def differing(one, other):
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


@settings(max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(start=SCRIPTS, steps=st.lists(STEPS, min_size=3, max_size=12))
def test_the_tree_follows_its_model(daemon, client, root, start, steps):
    workspace = root / f"ws-{next(_numbers)}"
    workspace.mkdir()
    subprocess.run(start, shell=True, cwd=workspace, capture_output=True)
    session = daemon.session(client, cwd=str(workspace))
    # Each checkpoint with its tree, and the paths that the user and the calls have changed since.
    moments = []
    for kind, argument in steps:
        before = tree(workspace)
        moments.append((mark(session), before, set(), set()))
        if kind == "user":
            subprocess.run(argument, shell=True, cwd=workspace, capture_output=True)
        elif kind == "command":
            reported = set(changes(session.run(argument)))
            changed = differing(before, tree(workspace))
            assert reported <= changed
            assert all(any(f"{r}/".startswith(f"{c}/") for r in reported) for c in changed)
        elif kind == "copy":
            checkpoint, then, _, _ = moments[argument % len(moments)]
            copy = root / f"copy-{next(_numbers)}"
            restore(session, checkpoint, into=str(copy))
            assert tree(copy) == then
        else:
            check_restore(session, workspace, *moments[argument % len(moments)])
        for _, _, by_user, by_calls in moments:
            (by_user if kind == "user" else by_calls).update(differing(before, tree(workspace)))
    session.call("session.close")


def check_restore(session, workspace, checkpoint, then, by_user, by_calls):
    before = tree(workspace)
    done = restore(session, checkpoint)
    if done["conflicts"]:
        assert set(done["conflicts"]) <= by_user and tree(workspace) == before
        forced = restore(session, checkpoint, force=True)
        restore(session, forced["checkpoint"])
        assert tree(workspace) == before
        return
    now = tree(workspace)
    for path in differing(before, now) - by_calls:  # Only as the folder of something restored.
        assert path not in before and now[path][1] is None
    for path in differing(then, now):  # Only by the user, or as the folder of something of theirs.
        assert any(f"{edited}/".startswith(f"{path}/") for edited in by_user)
