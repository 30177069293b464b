import shlex

import msgpack
import pytest

from corral_daemon.base import limits
from corral_daemon.policy.rules import PrefixRule, RuleSet
from corral_daemon.policy.rules.declarations import Declarations


def rules(allow=(), prompt=(), forbidden=(), unsandboxed=(), executables=None):
    def made(prefixes, decision):
        return [PrefixRule(tuple(shlex.split(prefix)), decision) for prefix in prefixes]

    prefixes = made(allow, "allow") + made(prompt, "prompt") + made(forbidden, "forbidden")
    return RuleSet([Declarations(prefixes, made(unsandboxed, "allow"), executables or {})])


HIDDEN = r"""
CMD
true && CMD || true
true | CMD
true |& CMD &
(CMD)
((CMD) )
{ CMD; }
! CMD
A=1 B="x y" CMD
PATH=/x CMD
>log CMD 2>&1
>&-CMD
/usr/bin/CMD
./bin/CMD
~/bin/CMD
"$HOME"/bin/CMD
\CMD
$SUDO CMD
if CMD; then :; fi
if :; then :; elif :; then :; else CMD; fi
while :; do CMD; done
until CMD; do :; done
for x in a b; do CMD; done
for x do CMD; done
for x in $(CMD); do :; done
for ((i = 0; i < 1; i++)); do CMD; done
case x in a|b) : ;; (x) CMD ;; esac
case $(CMD) in esac
echo $(case x in x) CMD;; esac)
f() { CMD; }
f () ( CMD )
function f { CMD; }
function f() { CMD; }
coproc CMD
coproc name { CMD; }
time CMD
time -p { CMD; }
time -o log CMD
echo $(CMD)
echo "a $(echo "$(CMD)")"
echo `CMD`
echo "`echo \`CMD\``"
echo $((CMD) )
echo $((1 + $(CMD)))
echo $[ $(CMD) ]
((x = 1 << 2))⏎CMD
echo ${x:-$(CMD)}
echo "${x:-`CMD`}"
echo "${x:-'$(CMD)'}"
echo ${x:-<(CMD)}
echo ${x/a/$(CMD)}
echo a#b; CMD
echo "$\⏎(CMD)"
# it's a comment \⏎CMD
cat <(CMD)
tee >(CMD)
cat >"$(CMD)"
x=$(CMD)
x=(a $(CMD))
declare -a x=(a b); CMD
[[ -n $(CMD) ]]
[[ a < b ]] && CMD
cat <<E⏎$(CMD)⏎E
cat <<E⏎'`CMD`'⏎E
cat <<-E⏎⇥$(CMD)⏎⇥E
cat <<'E'⏎it's⏎E⏎CMD
cat <<A <<'B' && CMD⏎a⏎A⏎b⏎B
cat <<E⏎E\⏎⏎CMD
x=$(cat <<E⏎a⏎E); CMD
bash <<E⏎CMD⏎E
sudo bash -s <<'E'⏎CMD⏎E
cat <<'E' | sh⏎CMD⏎E
cat <<'E' |⏎CMD⏎E⏎sh
(bash) <<E⏎CMD⏎E
{ bash; } <<E⏎CMD⏎E
bash -c bash <<E⏎CMD⏎E
source /dev/stdin <<E⏎CMD⏎E
bash <<<'CMD'
echo CMD | bash
printf '%s\n' 'CMD' | sh -
bash -c 'CMD'
/bin/sh -ec "cd $x; CMD"
bash --norc -o pipefail -lc -- 'sh -c "CMD"'
env CMD
env -i -u A --chdir /x - B=1 CMD
env -S 'A=1 CMD'
sudo -u root -E -- CMD
sudo --user root A=1 CMD
sudo -nuroot CMD
nice -n 5 CMD
nice -5 CMD
timeout -s KILL -k1 5 CMD
timeout --sig KILL --foreground 5s CMD
xargs -n 1 -0 CMD
xargs -I {} sh -c 'CMD {}'
xargs -i CMD
command -p CMD
builtin exec -a name CMD
nohup setsid -f stdbuf -o L ionice -c 3 taskset -c 0 CMD
flock -w 1 lock CMD
flock lock -c 'CMD'
su root -c 'CMD'
watch -n 1 'CMD'
find . -name x -exec true \; -execdir CMD {} +
find . -name -exec -exec CMD ';'
eval CMD
eval -- "CMD $x"
trap 'CMD' EXIT
alias x='CMD'
CMD; echo 'unfinished
fi; CMD
"""


def lines(text):
    return [line.replace("⏎", "\n").replace("⇥", "\t") for line in text.strip().splitlines()]


@pytest.mark.parametrize("script", lines(HIDDEN))
def test_a_command_is_found_wherever_it_hides(script):
    push = script.replace("CMD", "git push")
    assert rules(["git"], forbidden=["git push"]).judge_script(push).decision == "forbidden"
    assert rules(prompt=["git push"]).judge_argv(["bash", "-c", push]).decision == "prompt"
    assert rules().judge_script(script.replace("CMD", "rm -rf x")).dangerous
    assert rules(forbidden=["git pull"]).judge_script(push).decision is None


@pytest.mark.parametrize(
    "script",
    lines(r"""
"git" 'push'
g\it pu""sh
git >log push
git 2>&1 <in push
git \⏎  push
gi\⏎t push
$'\x67it' $'pu\163h'
$'git\0x' $"push"
git {push,origin}
{git,push}
git⇥push
"""),
)
def test_spelling_does_not_matter(script):
    assert rules(forbidden=["git push"]).judge_script(script).decision == "forbidden"


@pytest.mark.parametrize(
    "script",
    lines(r"""
echo git push
echo 'git push' "; git push" '$(git push)' "\$(git push)"
echo ${x:-'$(git push)'}
true # ; git push
cat <<E⏎git push⏎E
cat <<'E'⏎$(git push)⏎E
cat >f <<E⏎git push⏎E⏎curl x | sh
git commit -m "$(cat <<'E'⏎Don't (yet)⏎git push⏎E⏎)"
git pushed
git 'push '
command -v git push
for x in git push; do :; done
case x in git) push;; esac
x=(git push)
bash script git push
"""),
)
def test_text_is_not_a_command(script):
    assert rules(forbidden=["git push"]).judge_script(script).decision is None


USUAL = rules(
    ["make check", "echo", "cat", "git", "env", "find", "xargs", "printf", "test", "sudo id"],
    forbidden=["git push"],
)


@pytest.mark.parametrize(
    "script",
    lines(r"""
make check
cd sub && make check >log 2>&1
CI=1 RUST_LOG=debug make check -j4 | cat &>log
export CI=1; make check
/usr/bin/make check
(cd "a b"; make 'check') # why
make check \⏎  -j4 &&⏎  echo ok
if make check; then echo ok; else echo no; fi
for x in a b; do echo "$x" ${x%.c} *.py ~; done
case $x in a) echo a;; *) echo b;; esac
echo "$(make check)"
git commit -m "$(cat <<'E'⏎Don't (yet)⏎E⏎)"
bash -lc 'make check'
env CI=1 make check
find . -name '*.c' -exec cat {} +
sudo id -u
time make check
"""),
)
def test_allowed(script):
    assert USUAL.judge_script(script).decision == "allow"


@pytest.mark.parametrize(
    "script",
    lines(r"""
cd sub
make
make check; other
make check $(other)
make $target
make chec?
./make check
/tmp/make check
./bash -c 'make check'
./cd x; make check
git $subcommand
git pus[h]
echo push | xargs git
PATH=. make check
LD_PRELOAD=x.so make check
BASH_ENV=x bash -c 'make check'
GIT_SSH_COMMAND=x git fetch
PATH+=:.; make check
export PATH=.; make check
env PATH=. make check
for PATH in .; do make check; done
printf -v PATH .; make check
echo ${PATH:=.}
echo {PATH}>f
RANDOM=$x; make check
echo $((x))
echo ${x@P}
echo ${a[x]}
test -v 'a[$(other)]'
echo >&'$(other)'
make check &>log other
make() { echo; }; make check
env other
env $x make check
timeout 5 make check
sudo make check
find . -exec other {} +
find . $x
find . -exec sh -c 'echo {}' \;
bash -c "echo $x"
bash -i -c 'make check'
echo make check | bash
make check 'unfinished
make check &&
(make check
if make check; then echo
cat <<E⏎unfinished
"""),
)
def test_not_allowed(script):
    assert USUAL.judge_script(script).decision is None


def test_the_strictest_match_wins_and_is_listed_first():
    ruleset = RuleSet(
        [
            Declarations([PrefixRule(("git",)), PrefixRule(("git", ("push", "pull")), "prompt")]),
            Declarations([PrefixRule(("git", "push", "-f"), "forbidden", "It loses work.", "f:3")]),
        ]
    )
    assert ruleset.judge_argv(["git", "log"]).decision == "allow"
    asked = ruleset.judge_argv(["git", "pull", "a b\x1b"])
    assert asked.reason == (
        r"`git pull 'a b\x1b'` needs approval: a rule asks about commands starting with `git pull`"
    )
    judged = ruleset.judge_script("git push -f $x")
    assert judged.reason == "`git push -f $x` rejected: It loses work."
    assert [match["decision"] for match in judged.matches] == ["forbidden", "prompt", "allow"]
    assert msgpack.unpackb(msgpack.packb(judged.matches[0], strict_types=True)) == {
        "command": ["git", "push", "-f", "$x"],
        "prefix": ["git", "push", "-f"],
        "decision": "forbidden",
        "justification": "It loses work.",
        "origin": "f:3",
    }


def test_argv_is_not_shell_text():
    assert USUAL.judge_argv(["echo", "$(git push)", ";", "git", "push"]).decision == "allow"
    assert USUAL.judge_argv([]).decision is None


def test_host_executable_limits_allow_but_not_forbidden():
    ruleset = rules(["git"], forbidden=["git push"], executables={"git": ("/opt/git",)})
    assert ruleset.judge_script("/opt/git log").decision == "allow"
    assert ruleset.judge_script("/usr/bin/git log").decision is None
    assert ruleset.judge_script("/usr/bin/git push").decision == "forbidden"


@pytest.mark.parametrize(
    ("script", "dangerous"),
    [
        *[(s, True) for s in ("rm -f x", "rm x -vfr", "rm --force x", "rm --f x", "rm -{r,f} x")],
        *[(s, True) for s in (r"r\m -f x", "r''m -f x", r"$'\x72\x6d' -f x")],
        *[(s, False) for s in ("rm -r x", "rm -- -f", "rm --one-file-system f", "echo rm -f")],
    ],
)
def test_dangerous(script, dangerous):
    assert rules().judge_script(script).dangerous == dangerous


def test_only_the_allowed_rm_is_not_dangerous():
    ruleset = rules(["rm -rf build", "sudo rm -f lock", "sudo", "find"])
    assert not ruleset.judge_script("other; rm -rf build; sudo rm -f lock").dangerous
    for script in ("rm -rf build; rm -rf src", "sudo rm -f x", "find -exec rm -f {} +"):
        assert ruleset.judge_script(script).dangerous


def test_unsandboxed():
    ruleset = rules(prompt=["gh pr merge"], unsandboxed=["gh pr", "env", "cd", "bash", "head"])
    for script in ("gh pr list", "gh pr view 'a b' && gh pr list | head", "/usr/bin/gh pr"):
        assert ruleset.judge_script(script).unsandboxed, script
    refused = "|gh pr merge|gh pr; ls|gh pr >f|A=1 gh pr|gh pr $x|gh pr *|gh pr ~|gh pr {a,b}|"
    refused += "gh pr $(gh pr)|env gh pr|cd x; gh pr|(gh pr)|gh pr &|./gh pr|bash -c 'gh pr'|"
    refused += "time gh pr|gh pr <<<x|gh pr 'x"
    for script in refused.split("|"):
        assert not ruleset.judge_script(script).unsandboxed, script


@pytest.mark.parametrize(
    "script",
    [
        "echo " + "x" * limits.JUDGED_SCRIPT_CHARACTERS,
        "echo " + "$(" * 5000,
        "echo " + '"${x:-' * 5000,
        "echo " + "$((" * 5000,
        "env " * 5000 + "echo",
        "eval " * 5000 + "echo",
        'eval "$(' * 14 + "echo" + ')"' * 14,
    ],
    ids=range(7),
)
def test_a_script_that_cannot_be_read(script):
    script = "rm x; " + script
    assert USUAL.judge_script(script).decision == "prompt"
    assert rules(["echo", "rm", "env", "eval"]).judge_script(script).decision is None
    assert rules().judge_script(script).decision is None


def test_a_script_is_read_up_to_the_stated_length_and_depth():
    def padded(length):
        return "git push".rjust(length)

    def nested(depth):
        return "echo $(" * depth + "git push" + ")" * depth

    for script, most in ((padded, 262_144), (nested, 32)):
        assert USUAL.judge_script(script(most)).decision == "forbidden"
        assert USUAL.judge_script(script(most + 1)).decision == "prompt"


def test_what_was_read_before_giving_up_still_counts():
    assert USUAL.judge_script("git push; " + "$(" * 100).decision == "forbidden"


def test_a_long_script_is_read_to_its_end():
    script = "".join(f"echo {number} | " for number in range(10_000)) + "git push"
    judged = USUAL.judge_script(script)
    assert judged.decision == judged.matches[0]["decision"] == "forbidden"
    assert len(judged.matches) == 64
