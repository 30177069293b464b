"""`corral doctor`."""

from argparse import Namespace

from ..._dial import dial
from .._report import Commands, add_json_flag, print_json, print_table
from .._text import printable

CANNOT_TEST = 2


def register(commands: Commands) -> None:
    parser = commands.add_parser("doctor", help="try each guarantee of the sandbox on this host")
    add_json_flag(parser)
    parser.set_defaults(main=doctor, failure=CANNOT_TEST)


def doctor(options: Namespace) -> int:
    from .._trial import clean_up_on_signals
    from .checks import CHECKS
    from .examine import examine
    from .namespaces import advice

    clean_up_on_signals()
    with dial() as link:
        host = link.call("daemon.status")["host"]
        findings = [examine(link, check, host["problem"]) for check in CHECKS]
    results = [finding.result for finding in findings]
    healthy = "ok" in results and set(results) <= {"ok", "skipped"}
    faster = advice(host)
    if options.json:
        checks, steps = [finding._asdict() for finding in findings], faster and faster._asdict()
        print_json({"ok": healthy, "host": host, "checks": checks, "namespaces": steps})
        return int(not healthy)

    print(f"sandbox: {host['tier'] or 'unavailable'}, Landlock ABI {host['landlock_abi']}\n")
    # One cause often fails every check, so each remedy is given once.
    remedies = list(dict.fromkeys(finding.remedy for finding in findings if finding.remedy))
    print_table(
        ["RESULT", "REMEDY", "NO SANDBOX", "GUARANTEE"],
        (
            [f.result, f.remedy and remedies.index(f.remedy) + 1, f.control, f.guarantee]
            for f in findings
        ),
    )
    print()
    for number, remedy in enumerate(remedies, 1):
        print(f"{number}. {printable(remedy)}")
    print(f"{results.count('ok')} of {len(results)} guarantees were shown to hold.")
    if faster:
        print("\nThe faster tier needs user namespaces, which this host refuses.")
        print(*(f"- {step}" for step in faster.steps), sep="\n")
        if faster.apparmor_profile:
            print("", *map(printable, faster.apparmor_profile.splitlines()), sep="\n")
    return int(not healthy)
