"""A watch that goes by the kernel's events sees all that one which looks each time does."""

import subprocess
import sys
from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st

from corral_native.watch import Watch

WATCHED = ["a/b/file", "a/b/absent", "a/b/folder", "a/b/link", "a/none/deep", "via/file"]
START = "mkdir -p a/b/folder; touch a/b/file; ln -s file a/b/link; ln -s a/b via; ln a/b/file twin"
ACTS = [
    "touch a/b/other",
    "touch a/b/absent",
    "touch a/b/folder/entry",
    "echo more >>twin",
    "chmod 600 twin",
    "touch new; mv new a/b/file",
    "ln -sfn other a/b/link",
    "ln -sfn a via",
    "mkdir a/none",
    "touch a/none/deep",
    "rmdir a/b/folder",
    "mv a gone; mkdir -p a/b",
    "mv a/b gone-b; mkdir a/b",
    "mv gone a",
]
ENOUGH_TO_SUBSCRIBE = 40


def watch_of(root, name):
    watch = Watch()
    watch.add(f"{root}/{name}", entries=name.endswith("folder"))
    return closing(watch)


@settings(max_examples=150, deadline=None)
@given(name=st.sampled_from(WATCHED), acts=st.lists(st.sampled_from(ACTS), max_size=4))
def test_events_miss_nothing(tmp_path_factory, name, acts):
    root = tmp_path_factory.mktemp("watch")
    subprocess.run(START, shell=True, cwd=root, check=True)
    with watch_of(root, name) as by_events, watch_of(root, name) as by_looking:
        for act in acts:
            assert not any(by_events.changed() for _ in range(ENOUGH_TO_SUBSCRIBE))
            subprocess.run(act, shell=True, cwd=root, capture_output=True)
            changed = by_looking.changed()
            assert by_events.changed() == changed
            if changed:
                break


def test_a_mount_above_a_path(tmp_path):
    (tmp_path / "file").touch()
    script = f"""
import subprocess
from corral_native.watch import Watch
watch = Watch()
watch.add("{tmp_path}/file")
print(any(watch.changed() for _ in range({ENOUGH_TO_SUBSCRIBE})))
subprocess.run(["mount", "-t", "tmpfs", "none", "{tmp_path}"], check=True)
print(watch.changed())
"""
    argv = ["unshare", "--map-root-user", "--mount", sys.executable, "-c", script]
    assert subprocess.check_output(argv, text=True) == "False\nTrue\n"
