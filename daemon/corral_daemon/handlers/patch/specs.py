"""What the model is told about apply_patch, and the arguments that it takes."""

from typing import Any, NamedTuple

import msgspec

from corral_daemon.tools.arguments import parser
from corral_daemon.tools.spec import Json, object_schema, typed


class Arguments(NamedTuple):
    input: str
    environment_id: str | None = None
    folder: str = ""  # Where a command would have run, from the workspace.


class _Function(msgspec.Struct):
    input: str
    environment_id: str | None = None


_DESCRIPTION = """\
Adds, changes, moves and deletes files. Either the whole patch is applied, or nothing is.

*** Begin Patch
*** Add File: docs/new.md
+Each line of a new file begins with a plus.
*** Update File: src/app.py
*** Move to: src/main.py
@@ def greet(name):
     name = name.strip()
-    print("Hi", name)
+    print("Hello", name)
*** Delete File: old.txt
*** End Patch

Paths are relative to the workspace. `Move to` is optional. An update is a series of chunks, in \
the file's order. Each begins with `@@`, or with `@@ ` and a whole line of the file that comes \
before it. Its lines begin with a space (unchanged), `-` or `+`. The first place that fits is \
changed, so give about three unchanged lines on each side. End a chunk with `*** End of File` to \
match only there. To replace a file, delete it and then add it, in one patch."""

_GRAMMAR = r"""start: "*** Begin Patch\n" {environment}operation+ "*** End Patch" "\n"?
operation: add | delete | update
add: "*** Add File: " REST ADDED*
delete: "*** Delete File: " REST
update: "*** Update File: " REST ("*** Move to: " REST)? ANCHOR? chunk (ANCHOR chunk)*
chunk: (ADDED | OLD)+ "*** End of File\n"?
REST: /[^\n]+\n/
ANCHOR: /@@( [^\n]+)?\n/
ADDED: /\+[^\n]*\n/
OLD: /[ -][^\n]*\n/
"""


def description(environments: list[str], *, freeform: bool) -> str:
    if not freeform:
        return _DESCRIPTION
    text = f"{_DESCRIPTION} Send the patch as it is, not in JSON."
    if len(environments) > 1:
        text += (
            " To choose where to work, make the second line `*** Environment ID: NAME`, with one "
            f"of: {', '.join(environments)}. Default: {environments[0]}."
        )
    return text


def grammar(environments: list[str]) -> Json:
    choice = '("*** Environment ID: " REST)? ' if len(environments) > 1 else ""
    return {"type": "grammar", "syntax": "lark", "definition": _GRAMMAR.format(environment=choice)}


def schema() -> Json:
    return object_schema(["input"], input=typed("string", "The whole patch."))


def parse_function(arguments: Any) -> Arguments:
    given = parser(_Function)(arguments)
    return Arguments(given.input, given.environment_id)
