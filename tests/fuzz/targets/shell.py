"""Shell classification. An input is a script, which is only read, never run."""

import re
import shlex

from corral_daemon.policy.rules import PrefixRule, RuleSet
from corral_daemon.policy.rules.declarations import Declarations
from corral_daemon.policy.rules.reading import Reading
from corral_daemon.policy.rules.wrappers import UNWRAP

_ALLOWED = [PrefixRule((name,)) for name in ("ok", "echo", "cat", *UNWRAP)]
_RULES = RuleSet([Declarations([*_ALLOWED, PrefixRule(("bad", "x"), "forbidden")])])
_NO_RULES = RuleSet()
_IDLE_RULE = RuleSet([Declarations([PrefixRule(("never\0",))])])
# Here shlex splits as a shell does.
_ONE_COMMAND = re.compile(r"[^\n\r;&|#\\]+")


def check(data):
    script = data.decode(errors="replace")
    reading, decision = Reading(script), _RULES.judge_script(script).decision
    assert reading.certain or decision != "allow"
    if reading.plain and reading.commands and _ONE_COMMAND.fullmatch(script):
        assert [command.words for command in reading.commands] == [shlex.split(script)]

    # Each shortcut agrees with the long way.
    assert _NO_RULES.judge_script(script).dangerous == _IDLE_RULE.judge_script(script).dangerous
    longer = Reading(f"\n{script}")
    if reading.complete:
        assert (longer.commands, longer.certain) == (reading.commands, reading.certain)

    # No text hides the command before it, or gets the one after it allowed.
    assert _RULES.judge_script(f"bad x\n{script}").decision == "forbidden"
    if reading.certain:
        assert _RULES.judge_script(f"{script}\n\nbad x").decision != "allow"
    # Nor does a shell around it.
    wrapped = _RULES.judge_argv(["bash", "-c", "--", script]).decision
    assert decision != "forbidden" or wrapped in ("forbidden", "prompt")
    assert _RULES.judge_argv(["env", "bad", "x", script]).decision == "forbidden"


WORDS = [name.encode() + b" " for name in UNWRAP]
WORDS += b"""$( ${ $(( $' <( << <<- <<< && || ;; >& &> [[ ]] -c -- -rf rm
    if then fi for in do done case esac while function coproc time""".split()
WORDS += [b"bad x", b"\\\n"]
SEEDS = [
    b"ok 'a b' \"c\"",
    b"A=1 env -i nice -n 1 ok >f 2>&1 | xargs -I{} sh -c 'bad x' && rm -rf {a,b}",
    b"if ok; then for v in a `ok`; do echo \"${v:-$(b'a'd \\x)}\"; done; fi # bad x",
    b"case $a in (a|b) cat <(ok) ;; *) echo $((1 + 2)) $'\\x72m' ;; esac",
    b"f() { sh <<-E\n\t$(ok)\n\tE\n}; echo 'bad x' | sudo -u a bash; find . -exec ok {} \\;",
    b"r\\m -f a; eval 'timeout 1 ok'",
]
