"""`corral policy test`: runs commands under a profile, and checks their outcomes."""

import os
import time
from argparse import Namespace
from pathlib import Path

from ..._dial import dial
from ..._link import Link
from ...errors import CorralError
from .. import _flags, _trial
from .._report import print_json
from . import expect, report
from .file import Case, Suite, load

# These are about one command. Any other error ends the run.
_NOT_RUN = ("rejected", "command_not_found", "not_executable", "limit")


def main(options: Namespace) -> int:
    suite = load(options.file)
    folder = os.path.dirname(os.path.abspath(options.file))
    profile = _flags.profile(options, _flags.profile_name(suite.profile, folder))
    grant = _flags.grant(options)
    _trial.clean_up_on_signals()
    results = []
    with dial() as link:
        for case in suite.test:
            try:
                results.append(_try(link, suite, case, profile, grant))
            except (CorralError, OSError) as error:
                raise CorralError("cannot_test", f"{options.file}: {case.name}: {error}") from None
            except UnicodeEncodeError as error:
                why = f"this locale's {error.encoding} cannot spell its text. Set PYTHONUTF8=1"
                raise CorralError("cannot_test", f"{options.file}: {case.name}: {why}") from None
            if not options.json:
                report.print_result(results[-1])
    if options.json:
        print_json(report.as_json(options.file, results))
    else:
        report.print_summary(results)
    if options.junit:
        Path(options.junit).write_bytes(report.as_junit(options.file, results))
    return int(any(result.differences for result in results))


def _try(link: Link, suite: Suite, case: Case, profile: object, grant: object) -> report.Result:
    began = time.monotonic()
    with _trial.scratch() as scratch:
        workspace = Path(suite.workspace) if suite.workspace else None
        home = Path(named) if (named := case.home or suite.home) else None
        places = expect.Places(workspace or scratch.workspace, home or scratch.home)
        for name, text in (suite.fixtures | case.fixtures).items():
            path = places.locate(name)
            (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
            if not name.endswith("/"):
                path.write_bytes(text.encode())

        before = expect.snapshots(case, places)
        ran: _trial.Ran | CorralError
        with scratch.session(
            link, profile, grant, workspace=workspace, home=home, variables=suite.env | case.env
        ) as session:
            try:
                ran = _trial.run(link, session, case.argv, case.timeout)
            except CorralError as error:
                if error.code not in _NOT_RUN:
                    raise
                ran = error
        differences = [
            *expect.of_command(case, ran, places),
            *expect.of_files(case, before, expect.snapshots(case, places)),
        ]
    output = "" if isinstance(ran, CorralError) else ran.stdout + ran.stderr
    return report.Result(case, differences, output, time.monotonic() - began)
