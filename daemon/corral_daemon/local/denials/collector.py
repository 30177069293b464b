"""Gathers what the sandbox denied to one command, from all who know of it.

The kernel refuses without a word to Corral, so there is no one source. The proxy and the git guard
know their own refusals. A broker sees system calls fail, but most of those are harmless probes.
With namespaces alone, the only evidence is what the command printed.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import islice

from corral_daemon.base import limits
from corral_daemon.executor.process import ExecPlan, Observer
from corral_daemon.local.denials import observed, privileges, unseen
from corral_daemon.local.denials.busy import busy_denials
from corral_daemon.local.denials.hints import with_useful_grant
from corral_daemon.local.denials.inferred import path_denials, reserved_name_denials, unnamed_write
from corral_daemon.local.denials.limitations import limitations_met
from corral_daemon.local.denials.messages import (
    SHORTEST_MESSAGE,
    SIGN_OF_FAILURE,
    complaint_in,
    error_messages,
)
from corral_daemon.local.denials.script import Script
from corral_daemon.local.denials.withheld import needed_files, needed_secrets
from corral_daemon.local.process.variables import withheld_names
from corral_daemon.local.proxy import Ticket
from corral_daemon.local.sandbox.broker import Report
from corral_daemon.local.sandbox.view import Keeper, View
from corral_daemon.local.workspace.git.signing import signing_denial
from corral_daemon.local.workspace.git.symptoms import (
    denial_despite_success,
    login_denial,
    may_have_needed_index,
    pathless_denial,
    repository_denial,
)
from corral_daemon.policy.denial import MAX_DENIALS, Denial
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_native.output import Output

_MOST_KEPT = 8 * MAX_DENIALS
_SEARCHED_AFTER_SUCCESS = limits.DENIAL_SEARCH_BYTES // 8  # Every command pays for this search.


class DenialCollector:
    __slots__ = (
        "_context",
        "_plan",
        "_profile",
        "_reports",
        "_seen",
        "_suspect",
        "observer",
        "ticket",
    )

    def __init__(
        self, plan: ExecPlan, profile: Profile, context: PathContext, observer: Observer
    ) -> None:
        self.observer = observer
        self.ticket: Ticket | None = None  # The command's identity at the proxy.
        self._plan = plan
        self._context = context
        self._profile = profile
        self._reports: list[Report] = []
        self._seen: set[tuple[str, str]] = set()
        self._suspect = False  # Whether it failed, or its output says that a part of it did.

    def add(self, denial: Denial) -> None:
        key = (denial.operation, denial.target)
        most = limits.TRACED_DENIALS if self._profile.trace else _MOST_KEPT
        if denial.operation == "git":  # One file, such as the config, is refused for many reasons.
            key = (denial.evidence, denial.target)
            most += _MOST_KEPT
            self._seen.add(("write", denial.target))  # That would say the same, with no reason.
        if key not in self._seen and len(self._seen) < most:
            self._seen.add(key)
            self.observer.denied(denial)

    def hear_keeper(
        self, keeper: Keeper, exit_code: int | None = None, outputs: Sequence[Output] = ()
    ) -> None:
        """Call it before the keeper is released. `exit_code` and `outputs` come with the exit."""
        # Git often exits with 0 after a refusal, so these count whatever the exit code is.
        for denial in keeper.take_git_denials():
            self.add(denial)
        for notice in keeper.view.take_notices():
            self.observer.noticed(notice)
        if exit_code is None:
            return
        self._suspect = self._profile.confined and (exit_code != 0 or _shows_failure(outputs))
        if self._suspect or self._profile.trace:
            self._reports = keeper.reports()
            if self.ticket and self.ticket.read_refusals:
                self.ticket.read_refusals()

    def close_proxy(self) -> None:
        """The tree has gone. A question that was still open becomes a denial."""
        if self.ticket:
            self.ticket.close()

    def explain_exit(self, keeper: Keeper, exit_code: int, outputs: Sequence[Output]) -> None:
        paths = keeper.view.paths
        if self._profile.trace:
            for denial in observed.all_denials(self._reports, paths):
                self.add(denial)
        elif self._suspect or (exit_code and self._profile.confined):  # A timeout sets the code.
            output = b"\n".join(map(_both_ends, outputs))
            for denial in islice(self._causes(keeper.view, exit_code, output), 2 * MAX_DENIALS):
                self.add(with_useful_grant(denial, self._profile, paths))

    def _causes(self, view: View, exit_code: int, output: bytes) -> Iterator[Denial]:
        paths, context = view.paths, self._context
        script = Script(self._plan.argv, self._plan.cwd, context.home)
        text = os.fsdecode(output)
        messages = error_messages(text, script, failed=bool(exit_code))
        if not (exit_code or messages):
            return
        for notice in limitations_met(messages, self._plan, view):
            self.observer.noticed(notice)
        # What else git and the signer complain of would propose more than they need.
        by_git = signing_denial(output, paths, context)
        if not (by_git or exit_code):
            by_git = denial_despite_success(output, paths)
        if by_git:
            yield by_git
            return

        complaints = [each for m in messages if (each := complaint_in(m, script))]
        yield from privileges.privilege_denials(messages, script)
        yield from privileges.owner_denials(complaints, script)
        yield from unseen.process_denials(messages, script, exit_code)
        if view.has_mounts:  # Those refuse a path with no report to any broker.
            yield from path_denials(complaints, script, paths)
            yield from busy_denials(output, script.text, paths)
            refused = self.ticket.refused_ports if self.ticket else {}
            ports = unseen.missed_ports(messages, script, refused, failed=bool(exit_code))
            yield from unseen.port_denials(ports, view.cell.pid, self._profile)
        if view.has_mounts or not exit_code:
            yield from filter(None, [pathless_denial(output, script.text, paths)])
        if exit_code:
            needed_index = may_have_needed_index(exit_code, script.text)
            yield from observed.likely_causes(self._reports, paths, output, needed_index)
        else:
            yield from observed.complained_of(self._reports, paths, messages)
        yield from reserved_name_denials(messages, script, paths)
        if view.has_mounts and not any(operation == "connect" for operation, _ in self._seen):
            yield from unseen.address_denials(messages, script, self._profile)
        yield from unseen.socket_denials(messages, script, paths, context.variables)
        for explain in (login_denial, repository_denial):
            yield from filter(None, [explain(output, self._plan.cwd, paths)])
        if exit_code:
            withheld = withheld_names(context.variables, self._profile)
            if withheld:
                yield from needed_secrets(withheld, script.text, text)
        if exit_code and not self._seen:
            yield from needed_files(paths, self._plan.cwd, script.text, text)
        if view.has_mounts and not self._seen:
            yield from filter(None, [unnamed_write(complaints)])


def _shows_failure(outputs: Sequence[Output]) -> bool:
    """An exit code of 0 may be that of `tail`, or of the last of several commands."""
    for output in outputs:
        if output.size < SHORTEST_MESSAGE:
            continue
        if SIGN_OF_FAILURE.search(_both_ends(output, _SEARCHED_AFTER_SUCCESS)):
            return True
    return False


def _both_ends(output: Output, most: int = limits.DENIAL_SEARCH_BYTES) -> bytes:
    size = output.size
    if size <= 2 * most:
        return output.read(0, size)[1]
    return output.read(0, most)[1] + b"\n" + output.read(size - most, most)[1]
