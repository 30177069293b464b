"""`corral sessions`: those that `corral run --session` has opened."""

from argparse import Namespace

from .._dial import require_daemon, running_daemon
from .._display import print_json, print_table


def show(options: Namespace) -> int:
    daemon = running_daemon()
    every = daemon.call("daemon.status")["sessions"] if daemon else []
    named = [session for session in every if session.get("name")]
    if options.json:
        print_json(named)
    elif named:
        keys = ("name", "profile", "processes", "cwd")
        rows = ([session[key] for key in keys] for session in named)
        print_table(["NAME", "PROFILE", "PROCESSES", "WORKSPACE"], rows)
    else:
        print("No session has a name. To open one: corral run --session NAME -- ARGV...")
    return 0


def close(options: Namespace) -> int:
    with require_daemon() as daemon:
        session = daemon.call("session.join", name=options.name)["session"]
        daemon.call("session.close", session=session)
    return 0
