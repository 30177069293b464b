"""`corral policy test`: runs commands under a profile, and checks their outcomes."""

import os
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from ..._dial import dial
from ..._display import print_json, printable, quoted
from ..._wire import SimpleConnection
from ...errors import CorralError
from .. import _flags, _trial
from .suite import Case, Folders, Suite, compare_command, compare_files, load, snapshots

# These are about one command. Any other error ends the run.
_NOT_RUN = ("rejected", "command_not_found", "not_executable", "limit")
_LAST_LINES = 20
_LINE_LENGTH = 500


class Result(NamedTuple):
    case: Case
    differences: list[str]
    output: str
    seconds: float


def main(options: Namespace) -> int:
    suite = load(options.file)
    folder = os.path.dirname(os.path.abspath(options.file))
    profile = _flags.profile(options, _flags.profile_name(suite.profile, folder))
    grant = _flags.grant(options)
    _trial.clean_up_on_signals()
    results = []
    with dial() as daemon:
        for case in suite.test:
            try:
                results.append(_try(daemon, suite, case, profile, grant))
            except (CorralError, OSError) as error:
                raise CorralError("cannot_test", f"{options.file}: {case.name}: {error}") from None
            except UnicodeEncodeError as error:
                why = f"this locale's {error.encoding} cannot spell its text. Set PYTHONUTF8=1"
                raise CorralError("cannot_test", f"{options.file}: {case.name}: {why}") from None
            if not options.json:
                _print_result(results[-1])
    if options.json:
        print_json(_as_json(options.file, results))
    else:
        _print_summary(results)
    if options.junit:
        Path(options.junit).write_bytes(_as_junit(options.file, results))
    return int(any(result.differences for result in results))


def _try(
    daemon: SimpleConnection, suite: Suite, case: Case, profile: object, grant: object
) -> Result:
    began = time.monotonic()
    with _trial.scratch("policy test") as scratch:
        workspace = Path(suite.workspace) if suite.workspace else None
        named_home = case.home or suite.home
        home = Path(named_home) if named_home else None
        folders = Folders(workspace or scratch.workspace, home or scratch.home)
        for name, text in (suite.fixtures | case.fixtures).items():
            path = folders.locate(name)
            (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
            if not name.endswith("/"):
                path.write_bytes(text.encode())

        before = snapshots(case, folders)
        ran: _trial.Outcome | CorralError
        with scratch.session(
            daemon,
            profile,
            grant,
            workspace=workspace,
            home=home,
            variables=suite.env | case.env,
            # Only a trace sees what a command hides. Other tests can run on a host that has none.
            trace=case.denied is not None,
        ) as session:
            try:
                ran = _trial.run(daemon, session, case.argv, case.timeout)
            except CorralError as error:
                if error.code not in _NOT_RUN:
                    raise
                ran = error
        differences = [
            *compare_command(case, ran, folders),
            *compare_files(case, before, snapshots(case, folders)),
        ]
    output = "" if isinstance(ran, CorralError) else ran.stdout + ran.stderr
    return Result(case, differences, output, time.monotonic() - began)


def _details(result: Result) -> list[str]:
    run = result.case.run
    script = run.strip() if isinstance(run, str) else " ".join(map(quoted, run))
    output = [line[:_LINE_LENGTH] for line in result.output.splitlines()[-_LAST_LINES:]]
    lines = [f"$ {line}" for line in script.split("\n")]
    return list(map(printable, [*lines, *result.differences, *(f"| {line}" for line in output)]))


def _print_result(result: Result) -> None:
    print(f"{'FAIL' if result.differences else 'ok':6}{printable(result.case.name)}", flush=True)
    if result.differences:
        print("\n".join(f"      {line}" for line in _details(result)))


def _failures(results: list[Result]) -> int:
    return sum(bool(result.differences) for result in results)


def _print_summary(results: list[Result]) -> None:
    print(f"\n{len(results) - _failures(results)} passed, {_failures(results)} failed")


def _as_json(path: str, results: list[Result]) -> dict[str, Any]:
    tests = [
        {
            "name": result.case.name,
            "passed": not result.differences,
            "differences": result.differences,
            "seconds": round(result.seconds, 3),
        }
        for result in results
    ]
    failed = _failures(results)
    return {"file": path, "passed": len(results) - failed, "failed": failed, "tests": tests}


def _as_junit(path: str, results: list[Result]) -> bytes:
    """All text goes through `printable`, as XML cannot hold control characters."""
    totals = {
        "tests": str(len(results)),
        "failures": str(_failures(results)),
        "errors": "0",
        "time": f"{sum(result.seconds for result in results):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name=printable(path))
    for result in results:
        names = {"name": printable(result.case.name), "classname": printable(path)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        if result.differences:
            message = printable("; ".join(result.differences[:2]))
            failure = ElementTree.SubElement(case, "failure", message=message)
            failure.text = "\n".join(_details(result))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"
