import os
import stat

from harness import is_alive, until


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def tree(folder):
    """The mode and contents of everything beneath `folder`."""
    found = {}
    for top, folders, files in os.walk(folder):
        for name in folders + files:
            path = os.path.join(top, name)
            mode, data = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                data = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    data = file.read()
            found[os.path.relpath(path, folder)] = mode, data
    return found


def changes(result):
    return {change["path"]: change["kind"] for change in result["changes"]}


def mark(session, **params):
    return session.call("checkpoint.create", **params)["checkpoint"]


def history(session):
    return session.call("checkpoint.list")["checkpoints"]


def restore(session, checkpoint=None, **params):
    return session.call("checkpoint.restore", checkpoint=checkpoint, **params)


def kill(daemon):
    others = daemon.descendants()
    daemon.process.kill()
    until(lambda: not any(map(is_alive, [daemon.process, *others])))
