"""A program that evaluates one rules file: Starlark in, a JSON list of the calls it made out.

It is a process of its own because the interpreter overflows its stack on deep nesting, and does
not look at its deadline inside a builtin such as `max(range(n))`. It imports nothing of Corral's,
so that it starts quickly.
"""

import json
import re
import resource
import sys

import starlark

_FILE = "<rules>"
_FRAME = re.compile(rf"^ *(?:\*|-->) {_FILE}:(\d+)", re.M)
_PROBLEM = re.compile(r"^error: (.*?)(?=\n *--> |\Z)", re.M | re.S)


def _line(trace: str) -> int:
    lines = _FRAME.findall(trace)
    return int(lines[-1]) if lines else 1


def evaluate(text: str, functions: list[str]) -> dict[str, object]:
    calls = []

    def record(name: str, trace: str, arguments: object, keywords: object) -> None:
        calls.append((name, _line(trace), arguments, keywords))

    dialect = starlark.Dialect.extended()
    dialect.enable_load = False
    dialect.enable_f_strings = True
    module = starlark.Module()
    module.add_callable("_record", record)
    library = starlark.Globals.extended_by([starlark.LibraryExtension.CallStack])
    prelude = "".join(
        f"def {name}(*args, **kwargs): _record('{name}', call_stack(), args, kwargs)\n"
        for name in functions
    )
    try:
        starlark.eval(module, starlark.parse("<prelude>", prelude, dialect), library)
        starlark.eval(module, starlark.parse(_FILE, text + "\nNone", dialect), library)
    except starlark.StarlarkError as error:
        problem = _PROBLEM.search(str(error))
        line = min(_line(str(error)), len(text.rstrip("\n").split("\n")))
        return {"error": problem[1] if problem else str(error), "line": line}
    return {"calls": calls}


def main() -> None:
    seconds, memory_bytes, *functions = sys.argv[1:]
    for kind, limit in (
        (resource.RLIMIT_CPU, int(seconds)),
        (resource.RLIMIT_DATA, int(memory_bytes)),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard), hard))
    sys.stdout.write(json.dumps(evaluate(sys.stdin.buffer.read().decode(), functions)))


if __name__ == "__main__":
    main()
