"""Writes patches and files, and reads back whole folders."""

import itertools
import os

_calls = itertools.count(1)


def patch(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch", ""])


def update(path, *lines):
    return "\n".join([f"*** Update File: {path}", *lines])


def move(path, target, *lines):
    return update(path, f"*** Move to: {target}", *lines)


def add(path, *lines):
    return "\n".join([f"*** Add File: {path}", *(f"+{line}" for line in lines)])


def delete(path):
    return f"*** Delete File: {path}"


def heredoc(*lines, before=""):
    return f"{before}apply_patch <<'EOF'\n{patch(*lines)}EOF"


def begin(session, *lines, call_id=None):
    call_id = call_id or f"patch-{next(_calls)}"
    return session.send("tool.call", call_id=call_id, name="apply_patch", input=patch(*lines))


def apply(session, *lines, **params):
    return session.client.answer(begin(session, *lines, **params))


def applied(session, *lines):
    result = apply(session, *lines)
    assert result["status"] == "completed", result["output"]
    return result


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def contents(folder):
    """Each file's bytes, each link's target, and None for an empty folder."""
    found = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            found[name] = os.readlink(path)
        elif path.is_file():
            found[name] = path.read_bytes()
        elif path.is_dir() and not any(path.iterdir()):
            found[name] = None
    return found


def state(folder):
    """Contents, and what an undone patch must also leave as it was."""
    stats = {path: path.lstat() for path in folder.rglob("*") if not path.is_dir()}
    return contents(folder), {p: (s.st_ino, s.st_mode, s.st_mtime_ns) for p, s in stats.items()}
