"""`corral ps` and `kill`."""

import os
import shlex
from argparse import Namespace

from .. import _dial
from ._report import Commands, add_json_flag, duration, print_json, print_table, running_daemon


def register(commands: Commands) -> None:
    parser = commands.add_parser("ps", help="list the processes of all sessions")
    parser.add_argument("-a", "--all", action="store_true", help="include those that have exited")
    add_json_flag(parser)
    parser.set_defaults(main=ps)

    parser = commands.add_parser("kill", help="end a process and all its descendants")
    parser.add_argument("id", metavar="ID", type=int, help="as shown by `corral ps`")
    add_json_flag(parser)
    parser.set_defaults(main=kill)


def ps(options: Namespace) -> int:
    processes = []
    if link := running_daemon():
        with link:
            listed = link.call("process.list")["processes"]
        processes = [process for process in listed if options.all or process["state"] != "exited"]
    if options.json:
        print_json({"processes": processes})
        return 0
    print_table(
        ["ID", "SESSION", "STATE", "TTY", "EXIT", "TIME", "COMMAND"],
        (
            [
                process["process_id"],
                process["session"],
                process["state"],
                "yes" if process["tty"] else None,
                process["exit_code"],
                duration(process["wall_time"]),
                shlex.join(map(os.fsdecode, process["command"])),
            ]
            for process in processes
        ),
    )
    return 0


def kill(options: Namespace) -> int:
    if (link := running_daemon()) is None:
        raise _dial.not_running()
    with link:
        killed = link.call("process.kill", process_id=options.id)
    if options.json:
        print_json({"process_id": options.id, **killed})
    return 0
