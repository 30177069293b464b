"""Exec rules: which commands are refused, which need a question, and which need none.

files, evaluate, declarations    rules files, in and out
patterns                         what a rule that restricts was meant to match
words, syntax                    shell text -> the commands written in it
wrappers, reading                those -> the commands that they start in turn
ruleset                          the decisions
"""

from corral_daemon.policy.rules.declarations import PrefixRule
from corral_daemon.policy.rules.files import load, load_files, save_grant, save_prefix
from corral_daemon.policy.rules.ruleset import Judgement, RuleSet, propose_prefix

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
