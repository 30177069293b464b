"""Exec rules: which commands are refused, which need a question, and which need none.

files, evaluate, save    rules files, in and out
words, syntax            shell text -> the commands written in it
wrappers, reading        those -> the commands that they start in turn
ruleset, propose         the decisions
"""

from corral_daemon.policy.rules.files import load, load_files
from corral_daemon.policy.rules.model import Judgement, PrefixRule
from corral_daemon.policy.rules.propose import propose_prefix
from corral_daemon.policy.rules.ruleset import RuleSet
from corral_daemon.policy.rules.save import save_grant, save_prefix

__all__ = [
    "Judgement",
    "PrefixRule",
    "RuleSet",
    "load",
    "load_files",
    "propose_prefix",
    "save_grant",
    "save_prefix",
]
