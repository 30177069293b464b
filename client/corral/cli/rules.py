"""`corral rules check`."""

import os
from argparse import Namespace

from .._dial import dial
from .._wire import os_text
from ._flags import filled
from ._report import Commands, add_json_flag, print_json, print_table
from ._text import printable, quoted


def register(commands: Commands) -> None:
    family = commands.add_parser("rules", help="check a command against the rules")
    actions = family.add_subparsers(dest="action", metavar="ACTION", required=True)
    parser = actions.add_parser(
        "check",
        help="what the rules make of a command, which is not run",
        usage="%(prog)s [options] (--script TEXT | -- ARGV...)",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--rules",
        metavar="FILE",
        type=filled,
        action="append",
        help="only these files, and not yours and the administrator's",
    )
    parser.add_argument("--script", metavar="TEXT", help="a shell script, as a model would send it")
    add_json_flag(parser)
    parser.add_argument("argv", metavar="ARGV", nargs="...", help="the program and its arguments")

    def main(options: Namespace) -> int:
        argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
        if bool(argv) == (options.script is not None):
            parser.error("give either a command or --script")
        return check(options, argv)

    parser.set_defaults(main=main)


def check(options: Namespace, argv: list[str]) -> int:
    command = {"argv": list(map(os_text, argv))} if argv else {"script": os_text(options.script)}
    files = options.rules and [os_text(os.path.abspath(path)) for path in options.rules]
    with dial() as link:
        judged = link.call("rules.check", files=files, **command)
    if options.json:
        print_json(judged)
        return 0
    undecided = "not every command is certainly allowed" if judged["matches"] else "no rule matches"
    print(f"{judged['decision'] or 'undecided'}: {printable(judged['reason'] or undecided)}")
    if judged["dangerous"]:
        print("dangerous: from a model, it needs an approval")
    if judged["unsandboxed"]:
        print("unsandboxed: it may leave the sandbox with no question")
    if judged["matches"]:
        print()
        print_table(
            ["DECISION", "PREFIX", "ORIGIN", "JUSTIFICATION"],
            (
                [
                    match["decision"],
                    " ".join(map(quoted, match["prefix"])),
                    match["origin"],
                    match["justification"] or None,
                ]
                for match in judged["matches"]
            ),
        )
    return 0
