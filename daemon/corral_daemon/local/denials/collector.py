"""Gathers what the sandbox denied to one command, from all who know of it.

The kernel refuses without a word to Corral, so there is no one source. The proxy and the git guard
know their own refusals. A broker sees system calls fail, but most of those are harmless probes.
With namespaces alone, the only evidence is what the command printed.
"""

import re
import shlex
from collections.abc import Sequence

from corral_daemon.base import limits
from corral_daemon.executor.process import ExecPlan, Observer
from corral_daemon.local.denials import observed
from corral_daemon.local.denials.inferred import read_denials
from corral_daemon.local.denials.withheld import needed_secrets
from corral_daemon.local.process.variables import withheld_names
from corral_daemon.local.proxy import Ticket
from corral_daemon.local.sandbox.broker import Report
from corral_daemon.local.sandbox.view import Keeper
from corral_daemon.local.workspace.git.signing import signing_denial
from corral_daemon.local.workspace.git.symptoms import denial_despite_success, pathless_denial
from corral_daemon.policy.denial import MAX_DENIALS, Denial
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_native.output import Output

_MOST_KEPT = 8 * MAX_DENIALS


class DenialCollector:
    __slots__ = ("_context", "_plan", "_profile", "_reports", "_seen", "observer", "ticket")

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

    def hear_keeper(self, keeper: Keeper, exit_code: int | None = None) -> None:
        """Call it before the keeper is released. `exit_code` is given at the command's exit."""
        # Git often exits with 0 after a refusal, so these count whatever the exit code is.
        for denial in keeper.take_git_denials():
            self.add(denial)
        for notice in keeper.view.take_notices():
            self.observer.noticed(notice)
        if exit_code is not None and (exit_code or self._profile.trace):
            self._reports = keeper.reports()

    def close_proxy(self) -> None:
        """The tree has gone. A question that was still open becomes a denial."""
        if self.ticket:
            self.ticket.close()

    def explain_exit(self, keeper: Keeper, exit_code: int, outputs: Sequence[Output]) -> None:
        paths = keeper.view.paths
        if self._profile.trace:
            for denial in observed.all_denials(self._reports, paths):
                self.add(denial)
            return
        if not self._profile.confined or not (exit_code or "git" in " ".join(self._plan.argv)):
            return
        output = b"\n".join(map(_both_ends, outputs))
        if not exit_code:
            unnoticed = denial_despite_success(output, paths)
            if unnoticed:
                self.add(unnoticed)
            return
        unsigned = signing_denial(output, paths, self._context)
        if unsigned:  # The signer's own complaints would propose more than it needs.
            self.add(unsigned)
            return
        if keeper.view.has_mounts:  # Those refuse a path with no report to any broker.
            script = _script(self._plan.argv)
            for denial in read_denials(output, self._plan.cwd, script, paths):
                self.add(denial)
            by_git = pathless_denial(output, script, paths)
            if by_git:
                self.add(by_git)
        for denial in observed.likely_causes(self._reports, paths, output):
            self.add(denial)
        withheld = withheld_names(self._context.variables, self._profile)
        if withheld:
            text = output.decode(errors="replace")
            for denial in needed_secrets(withheld, _script(self._plan.argv), text):
                self.add(denial)


def _both_ends(output: Output) -> bytes:
    _, end = output.read(
        max(output.size - limits.DENIAL_SEARCH_BYTES, 0), limits.DENIAL_SEARCH_BYTES
    )
    if output.size <= len(end):
        return end
    _, start = output.read(0, limits.DENIAL_SEARCH_BYTES)
    return start + b"\n" + end


def _script(argv: Sequence[str]) -> str:
    """What was given to a shell, or else the command as one would type it there."""
    is_shell = len(argv) > 2 and re.fullmatch(r"-\w*c", argv[-2])
    return argv[-1] if is_shell else shlex.join(argv)
