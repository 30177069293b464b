"""What a rules file says: the functions that it may call, and the checks on their arguments."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from corral_daemon.base.config import invalid, with_hint
from corral_daemon.base.settings import Table
from corral_daemon.base.text import convert
from corral_daemon.policy.hosts import HostRule
from corral_daemon.policy.profile import GrantTable
from corral_daemon.policy.rules import patterns
from corral_daemon.policy.rules.patterns import Pattern

Decision = Literal["allow", "prompt", "forbidden"]

_Examples = list[str | list[str]] | None
# A `#` begins a comment only where a word could begin. shlex would see one inside a word too.
_WORD_OR_COMMENT = re.compile(r"""#[^\n]*|((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+)""", re.S)


class PrefixRule(Table, frozen=True):
    """Matches a command that begins with `pattern`: tokens, or lists of alternatives."""

    pattern: Pattern
    decision: Decision = "allow"
    justification: str = ""
    origin: str = ""

    def __post_init__(self) -> None:
        if not self.pattern:
            raise ValueError("`pattern` is empty")
        if not all(self.choices()):
            raise ValueError("`pattern` has an empty list of alternatives")

    def choices(self) -> list[Sequence[str]]:
        return patterns.choices(self.pattern)

    def readings(self) -> list["PrefixRule"]:
        """For a rule that restricts. Raises ValueError."""
        found = patterns.readings(self.pattern)
        return [msgspec.structs.replace(self, pattern=pattern) for pattern in found]


class GrantRule(Table, frozen=True):
    workspace: str
    profile: str
    grant: dict[str, Any]


@dataclass
class Declarations:
    """All that one file says."""

    prefixes: list[PrefixRule] = field(default_factory=list)
    unsandboxed: list[PrefixRule] = field(default_factory=list)
    executables: dict[str, tuple[str, ...]] = field(default_factory=dict)
    hosts: list[tuple[HostRule, Decision]] = field(default_factory=list)
    grants: list[GrantRule] = field(default_factory=list)


class StarlarkCall(NamedTuple):
    function: str
    line: int
    arguments: list[Any]
    keywords: dict[str, Any]


# In each of these, the order of the fields is that of the positional arguments.
class _Prefix(Table, frozen=True):
    pattern: Pattern
    decision: Decision | None = None
    match: _Examples = None
    not_match: _Examples = None
    justification: str | None = None


class _Unsandboxed(Table, frozen=True):
    pattern: Pattern
    match: _Examples = None
    not_match: _Examples = None
    justification: str | None = None


class _Executable(Table, frozen=True):
    name: str
    paths: tuple[str, ...]


class _Network(Table, frozen=True):
    host: str
    protocol: Literal["http", "https", "https_connect", "http-connect", "socks5_tcp", "socks5_udp"]
    decision: Literal["allow", "prompt", "forbidden", "deny"]
    justification: str | None = None


FUNCTIONS: dict[str, type[Table]] = {
    "prefix_rule": _Prefix,
    "unsandboxed_rule": _Unsandboxed,
    "host_executable": _Executable,
    "network_rule": _Network,
    "grant_rule": GrantRule,
}


def declare(path: str, calls: Sequence[StarlarkCall]) -> Declarations:
    found = Declarations()
    examples = []
    for call in calls:
        with _blaming(path, call):
            given = _bind(call)
            if isinstance(given, _Prefix | _Unsandboxed):
                decision = given.decision if isinstance(given, _Prefix) else None
                origin = f"{path}:{call.line}"
                rule = PrefixRule(
                    given.pattern, decision or "allow", given.justification or "", origin
                )
                examples.append((call, rule, given))
            elif isinstance(given, _Executable):
                found.executables[given.name] = _paths(given)
            elif isinstance(given, _Network):
                found.hosts.append(_host(given, f"{path}:{call.line}"))
            elif isinstance(given, GrantRule):
                if not os.path.isabs(given.workspace):
                    raise ValueError(f"`workspace` must be absolute, not {given.workspace!r}")
                convert(given.grant, GrantTable)
                workspace = os.path.normpath(given.workspace)
                found.grants.append(GrantRule(workspace, given.profile, given.grant))
    # Last, because a host_executable counts wherever it stands in the file.
    for call, rule, given in examples:
        with _blaming(path, call):
            for example in given.match or ():
                if not _fits(rule, example, found):
                    raise ValueError(f"the `match` example {example!r} does not match")
            for example in given.not_match or ():
                if _fits(rule, example, found):
                    raise ValueError(f"the `not_match` example {example!r} matches")
            rules = found.prefixes if isinstance(given, _Prefix) else found.unsandboxed
            rules += [rule] if rule.decision == "allow" else _as_meant(rule, given, found)
    return found


def _as_meant(
    rule: PrefixRule, given: _Prefix | _Unsandboxed, found: Declarations
) -> list[PrefixRule]:
    """An example is its author's word that an odd pattern is meant as it stands."""
    if not given.match:
        try:
            patterns.check(rule.pattern)
        except ValueError as error:
            raise ValueError(
                f"{error}. If you mean that very text, add a `match` example"
            ) from None
    readings = rule.readings()
    excluded = given.not_match or ()
    goes_too_far = any(_fits(one, example, found) for one in readings for example in excluded)
    return [rule] if goes_too_far else readings


@contextmanager
def _blaming(path: str, call: StarlarkCall) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.ValidationError) as error:
        problem = with_hint(error, FUNCTIONS[call.function])
        raise invalid(f"{path}:{call.line}", f"{call.function}: {problem}") from None


def _bind(call: StarlarkCall) -> Table:
    kind = FUNCTIONS[call.function]
    positional = dict(zip(kind.__struct_fields__, call.arguments, strict=False))
    if len(positional) < len(call.arguments):
        raise ValueError("too many arguments")
    twice = positional.keys() & call.keywords
    if twice:
        raise ValueError(f"`{min(twice)}` is given twice")
    return msgspec.convert(positional | call.keywords, kind)


def _paths(given: _Executable) -> tuple[str, ...]:
    if not given.name or "/" in given.name:
        raise ValueError(f"`name` must be a program's bare name, not {given.name!r}")
    paths = tuple(map(os.path.expanduser, given.paths))
    for path in paths:
        if not os.path.isabs(path) or os.path.basename(path) != given.name:
            raise ValueError(f"{path!r} is not an absolute path that ends in {given.name!r}")
    return paths


def _host(given: _Network, origin: str) -> tuple[HostRule, Decision]:
    try:
        host = HostRule.parse(given.host.strip(), origin)
    except ValueError as error:
        raise ValueError(f"`host`: {error}") from None
    if given.decision == "allow":
        return host, "allow"
    return host._replace(port=None), "prompt" if given.decision == "prompt" else "forbidden"


def _fits(rule: PrefixRule, example: str | list[str], found: Declarations) -> bool:
    """Examples are matched as Codex does it, so that a file that loads there loads here."""
    words = (
        shlex.split(_WORD_OR_COMMENT.sub(r"\1", example)) if isinstance(example, str) else example
    )
    if not words:
        raise ValueError("an example is empty")
    programs, *rest = rule.choices()
    program, name = words[0], os.path.basename(words[0])
    stands_for_name = os.path.isabs(program) and program in found.executables.get(name, [program])
    return (
        (program in programs or (stands_for_name and name in programs))
        and len(words) > len(rest)
        and all(word in choices for word, choices in zip(words[1:], rest, strict=False))
    )
