"""The results, for people and for CI."""

from typing import Any, NamedTuple
from xml.etree import ElementTree

from .._text import printable, quoted
from .file import Case

_LAST_LINES = 20
_LINE_LENGTH = 500


class Result(NamedTuple):
    case: Case
    differences: list[str]
    output: str
    seconds: float


def _details(result: Result) -> list[str]:
    run = result.case.run
    script = run.strip() if isinstance(run, str) else " ".join(map(quoted, run))
    output = [line[:_LINE_LENGTH] for line in result.output.splitlines()[-_LAST_LINES:]]
    lines = [f"$ {line}" for line in script.split("\n")]
    return list(map(printable, [*lines, *result.differences, *(f"| {line}" for line in output)]))


def print_result(result: Result) -> None:
    print(f"{'FAIL' if result.differences else 'ok':6}{printable(result.case.name)}", flush=True)
    if result.differences:
        print("\n".join(f"      {line}" for line in _details(result)))


def _failures(results: list[Result]) -> int:
    return sum(bool(result.differences) for result in results)


def print_summary(results: list[Result]) -> None:
    print(f"\n{len(results) - _failures(results)} passed, {_failures(results)} failed")


def as_json(path: str, results: list[Result]) -> dict[str, Any]:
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


def as_junit(path: str, results: list[Result]) -> bytes:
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
