"""Decides whether a patch may write its files, and with which grant.

Unlike a command, a patch names its paths beforehand, so the question comes first and there is no
retry. The kernel still has the last word.
"""

from dataclasses import dataclass

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import visible, within
from corral_daemon.executor.files import Files, Write
from corral_daemon.executor.interface import Environment
from corral_daemon.orchestrator.approvals import Caller, Question, Rejected
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.policy.approval import Action, Situation
from corral_daemon.policy.denial import MAX_DENIALS, Denial
from corral_daemon.policy.profile import Grant, Profile, merge_grants

_SUMMARY_LINES = 400


@dataclass
class Ruling:
    environment: Environment
    paths: list[str]
    denials: list[Denial]
    situations: list[Situation]  # To ask about. With none, the patch may go ahead.
    grant: Grant | None = None
    lasting: bool = True  # Whether an approval may keep the grant.
    hopeless: bool = False  # No answer could allow it.
    readable: bool = True  # Whether the patch can be checked before it is asked about.

    def keys(self) -> list[tuple[Profile, str]]:
        return [(self.environment.profile, self.environment.host + path) for path in self.paths]


class _PatchQuestion(Question):
    def summary(self) -> str:
        patch = self.details["patch"]
        lines = [visible(line.expandtabs()) for line in patch[:_SUMMARY_LINES]]
        if len(patch) > len(lines):
            lines.append(f"… and {len(patch) - len(lines)} more lines")
        return "\n".join([super().summary(), "Patch:", *(f"  {line}" for line in lines)])


class FileChanges:
    def __init__(self, orchestrator: Orchestrator) -> None:
        self._orchestrator = orchestrator
        self._approved: dict[tuple[Profile, str], None] = {}  # Paths, while the profile stays.

    async def judge(
        self, caller: Caller, environment: Environment, files: Files, writes: list[Write]
    ) -> Ruling:
        actions = caller.policy.actions
        ruling = Ruling(environment, list(dict.fromkeys(write.path for write in writes)), [], [])
        ruling.denials, ruling.readable = await files.check_writes(writes)
        if ruling.denials:
            ruling.situations.append(Situation.GRANT)
            await self._find_grant(caller, ruling)
            _withhold_wide_grants(ruling)
            ruling.hopeless = not ruling.grant or actions[Situation.GRANT] is Action.REFUSE
            for denial in ruling.denials[: 8 * MAX_DENIALS]:
                fields = {"operation": "write", "target": denial.target, "grant": denial.grant}
                self._orchestrator.audit.add(
                    "denial", caller.call_id, fields | ruling.environment.via_field
                )
        if actions[Situation.PATCH] is not Action.RUN and ruling.keys() - self._approved.keys():
            ruling.situations.append(Situation.PATCH)
        return ruling

    async def approve(self, caller: Caller, ruling: Ruling, cwd: str, patch: str) -> None:
        """Returns only with a yes."""
        if ruling.denials and not ruling.grant:
            raise Rejected("rejected: the sandbox does not allow it")
        reason = "The patch would change these files."
        if ruling.grant:
            reason = "The patch would change these files, in the sandbox, with this grant added."
        question = _PatchQuestion(ruling.situations, reason, ruling.environment, cwd)
        question.grant, question.key = ruling.grant, ("patch", hash(tuple(ruling.keys())))
        question.lasting = ruling.lasting
        lines = [line.removesuffix("\r") for line in patch.strip().split("\n")]
        question.details = {"paths": ruling.paths, "patch": lines}
        approvals = self._orchestrator.approvals
        try:
            await approvals.obtain(caller, question)
        except Rejected:
            if not ruling.hopeless:
                raise
            inside = all(within(each.target, ruling.environment.cwd) for each in ruling.denials)
            why = "is blocked by read-only sandbox" if inside else "outside of the project"
            raise Rejected(f"rejected: writing {why}; rejected by user approval settings") from None
        if approvals.is_remembered(question.key):
            self._approved |= dict.fromkeys(ruling.keys())
            while len(self._approved) > limits.REMEMBERED_APPROVALS:
                del self._approved[next(iter(self._approved))]

    def record(self, caller: Caller, ruling: Ruling, cwd: str, profile: Profile) -> None:
        """Before the first write: nothing is written unrecorded."""
        audit = self._orchestrator.audit
        fields = {
            "paths": ruling.paths,
            "cwd": cwd,
            "grant": ruling.grant,
            "profile": ruling.environment.profile.name,
            "rights": audit.rights(profile),
            "sandboxed": profile.confined,
        }
        audit.commit("patch", caller.call_id, fields)

    async def _find_grant(self, caller: Caller, ruling: Ruling) -> None:
        if not all(denial.grant for denial in ruling.denials):
            return
        wanted = merge_grants(denial.grant for denial in ruling.denials)
        try:
            ruling.grant = await self._orchestrator.grants.pin(
                caller.policy, ruling.environment, wanted
            )
        except Refusal as refusal:
            ruling.denials = [
                denial._replace(evidence=refusal.message, grant=None) for denial in ruling.denials
            ]


def _withhold_wide_grants(ruling: Ruling) -> None:
    """A new file in the home takes all of the home. That can be approved only for the one call."""
    for number, denial in enumerate(ruling.denials):
        wide = ruling.environment.profile.wide_folder(denial.grant)
        if wide:
            why = f"it takes all of {wide}, so only an approval of this one call allows it"
            ruling.denials[number] = denial._replace(evidence=why, grant=None)
            ruling.lasting = False
