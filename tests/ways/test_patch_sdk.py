"""The SDK's face of patches: results, events and diffs."""

import corral


def adding(path):
    return f"*** Begin Patch\n*** Add File: {path}\n+hi\n*** End Patch"


def test_results_and_events_say_what_changed(sdk_session, workspace):
    events = []
    result = sdk_session(on_event=events.append).call("apply_patch", input=adding("a"))
    changes = [corral.Change("add", "a", None)]
    assert (result.patch.changes, result.patch.left) == (changes, [])
    begin, end = (event for event in events if event.type.startswith("patch."))
    assert (begin.cwd, begin.changes) == (str(workspace), changes)
    assert (end.status, end.changes, end.sandbox) == ("completed", changes, result.patch.sandbox)
    assert end.sandbox.profile == "workspace"
    assert result.patch.notices == end.notices == []


def test_a_rejected_patch_has_its_denials(sdk_session, root):
    result = sdk_session().call("apply_patch", input=adding(root / "no"))
    assert result.status == "rejected" and result.patch.denials[0].target == str(root / "no")


def test_diffs_count_from_a_mark(sdk_session, root):
    (root / "out").mkdir()
    session = sdk_session(profile={"extends": "workspace", "files": {"write": [f"{root}/out"]}})
    session.call("apply_patch", input=adding("first"))
    mark = session.patch_mark()
    assert session.patch_diff(mark) == corral.PatchDiff(b"", {})
    for path in ("second", root / "out/third"):
        session.call("apply_patch", input=adding(path))
    since = session.patch_diff(mark)
    assert b"+++ b/second\n" in since.diff and b"first" not in since.diff
    assert since.omitted == {f"{root}/out/third": "outside"}
    assert b"+++ b/first\n" in session.patch_diff().diff
