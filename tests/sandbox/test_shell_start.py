"""A command cannot tell a fork of the loaded shell from plain `bash -c`."""

import shlex
import signal

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import until
from sandbox.shells import BASH, Shells, installed, run
from sandbox.tools import on_hosts, on_main_hosts, python

on_both_tiers = on_hosts("root", "brokered")
each_shell = pytest.mark.parametrize("name", ["bash", "dash", "sh", "zsh"])

_STATUS = (
    "Name|Umask|Uid|Gid|Groups|FDSize|Threads|Sig(Pnd|Blk|Ign|Cgt)|Cap...|NoNewPrivs|Seccomp.*"
)
# Each prints something, in any of the shells.
LOOKS = {
    "parameters": 'echo "$0|$#|$*|$-|$?|$first|$SHLVL|$PWD|$OLDPWD"',
    "variables": "env; cat /proc/$$/environ",
    "the command line": "cat /proc/$$/cmdline /proc/$$/comm; readlink /proc/$$/exe /proc/$$/cwd; :",
    "ps": "ps -ww -o comm=,args=,ni=,user=,cls= -p $$; ps eww -o args= -p $$; :",
    "pgrep": "pgrep -f 'needle-[0-9]' | grep -cx $$; pgrep -x ${0##*/} | grep -cx $$ # needle-1",
    "its pid": "read -r pid _ _ parent _ </proc/self/stat; echo $((pid - $$)) $((parent - PPID))",
    "its group": "echo $(($(ps -o pgid= -p $$) - $$)) $(($(ps -o sid= -p $$) == $$))",
    # The preforked process that started it is a sibling until the keeper has reaped that.
    "its parent": "cat /proc/$PPID/comm /proc/$PPID/cmdline; list=/proc/$PPID/task/$PPID/children"
    '; until [ "$(cat $list)" = "$$ " ]; do :; done; echo alone',
    "its status": "while read -r line; do echo $line; done </proc/$$/status >status"
    f"; grep -E '^({_STATUS}):' status",
    "a child's signals": "grep -E '^Sig(Pnd|Blk|Ign|Cgt)' /proc/self/status; trap",
    "descriptors": "(cd /proc/self/fd; echo *); grep -h flags /proc/$$/fdinfo/[012]; :",
    "limits": "ulimit -a; cat /proc/$$/limits; umask; nice",
    "being dumpable": "stat -c '%u %a' /proc/$$/mem /proc/$$/fd; head -c0 /proc/$$/mem; echo $?",
    "the last command's exec": "export SHELL_PID=$$; /bin/sh -c 'echo $((SHELL_PID == $$))'",
    "messages": "absent; /dev/null; cd /absent; cat </absent; echo ${unset?is not set}",
    "a trap": "trap 'echo caught' USR1; trap 'echo over' EXIT; kill -USR1 $$; exit 7",
    "death by a signal": "echo going; kill -TERM $$; sleep 60",
    "a closed pipe": "yes | head -1; echo $?",
    # Dash says "Terminated" only if the job is still alive when the wait begins.
    "a background job": "sleep 60 & kill $!; wait $! 2>/dev/null; echo $?",
    "the locale": "a=é; echo ${#a}; LC_ALL=C; echo ${#a}; LC_ALL=C.UTF-8; echo ${#a}; LC_ALL=no",
}
BASH_LOOKS = {
    "all that bash holds": "declare -p | grep -v ' BASH_EXECUTION_STRING='; set -o; shopt; hash",
    "seconds": "echo $((SECONDS < 30)) $((BASHPID - $$)) $LINENO",
    "a seed": "RANDOM=7; echo $RANDOM $RANDOM",
    "a syntax error": "echo before\nif then",
    "deep recursion": "f() { (($1)) && f $(($1 - 1)); }; f 2000; echo back",
    "a child that is killed": "sh -c 'kill -9 $$'; echo $?",
    "a job's own group": "set -m; sleep 60 & kill -- -$!; wait $! 2>/dev/null; echo $?",
}


@pytest.fixture
def shells(session, workspace):
    return Shells(session, workspace)


def test_it_is_used_on_every_host(shells):
    assert shells.compare("; ".join(f"({look})" for look in list(LOOKS.values())[:3])).stdout


@on_main_hosts
def test_what_bash_can_see(shells):
    for name, script in (LOOKS | BASH_LOOKS).items():
        assert shells.compare(script).stdout or name == "messages", name


@pytest.mark.parametrize("name", ["dash", "sh", "zsh"])
@on_both_tiers
def test_what_other_shells_can_see(name, shells):
    for look, script in LOOKS.items():
        assert any(shells.compare(script, shell=installed(name))[1:]), look


@on_both_tiers
def test_the_settings_of_a_start(open_session, workspace):
    shells = Shells(open_session(umask=0o027), workspace)
    (workspace / "startup").write_text("echo started")
    env = {"BASH_ENV": "./startup", "LC_ALL": "C.UTF-8", "_": "given", "not a name": "", "A": "\n="}
    script = 'umask; echo "$0|$1|$2|$first"; cat; cat /proc/$$/environ /proc/$$/cmdline; exit 3'
    ran = shells.compare(script, "zero", "", "é two", env=env, data=b"typed\n")
    assert ran.exit_code == 3
    assert ran.stdout.decode().startswith("started\n0027\nzero||é two|")


@on_both_tiers
def test_a_models_commands_use_it(session):
    until(lambda: int(session.output("ps -o flags= -p $$; :")) & 1)  # Forked, with no exec.


@on_both_tiers
def test_a_terminal_is_its_own_from_the_start(shells):
    script = "stty size </dev/tty; ps -o stat= -p $$ | tr -cd +"  # The plus: in the foreground.
    shells.load()
    ran = shells.never_forks(script, tty=True, rows=30, cols=90)
    assert ran.stdout.split() == [b"30", b"90", b"+"]
    id = shells.session.start(BASH, "-c", "read -r line", tty=True)
    shells.session.call("process.write", process_id=id, data=b"\x03")
    assert shells.session.call("process.wait", process_id=id)["exit_code"] == 128 + signal.SIGINT


@on_both_tiers
def test_a_signal_at_the_very_start_is_not_lost(shells):
    shells.load()
    for _ in range(20):
        id = shells.session.start(BASH, "-c", "read -r line", stdin=True)
        shells.session.call("process.signal", process_id=id, signal=signal.SIGKILL)
        assert shells.session.call("process.wait", process_id=id, timeout=30)["exit_code"] == 137


@on_both_tiers
def test_a_folder_that_cannot_be_entered(shells, workspace):
    (workspace / "shut").mkdir(mode=0)

    def refusal():
        return shells.session.exec("true", workdir=str(workspace / "shut"))["output"]

    plain = refusal()
    shells.load()
    assert refusal() == plain and "shut" in plain


@on_both_tiers
def test_the_host_sees_the_command(shells, daemon):
    shells.load()
    argv = [BASH, "-c", "echo up; read -r line # seen"]
    id = shells.session.start(*argv, stdin=True, env={"MINE": "seen"})
    shells.session.read_until(id, b"up")
    [process] = daemon.descendants(*argv)
    assert (process.name(), process.environ()["MINE"]) == ("bash", "seen")
    keeper = psutil.Process(process.ppid())
    assert (keeper.name(), keeper.cmdline()) == ("corral-cell", ["corral-cell"])
    until(lambda: keeper.children() == [process])  # Once it has reaped the preforked process.


@on_both_tiers
def test_a_debugger_can_attach(shells):
    # Where Yama forbids attaching to a parent, it is the refusal that is compared.
    look = "-ex 'info sharedlibrary' -ex 'echo over'"
    gdb = f"timeout -s KILL 60 {installed('gdb')} -batch -p $$ {look} 2>&1"
    shells.load()
    assert shells.compare(f"{gdb} | grep -Eo '/libtinfo.*|^over'").stdout.endswith(b"over\n")


@on_both_tiers
def test_random_numbers_and_clocks_start_anew(shells):
    script = "echo $RANDOM$RANDOM$RANDOM $SRANDOM$SRANDOM $(mktemp -u)"
    words = [word for _ in range(10) for word in shells.forked(script).ran.stdout.split()]
    assert len(set(words)) == len(words)
    run(shells.session, "sleep", "2.1")
    assert shells.forked("echo $SECONDS").ran.stdout in (b"0\n", b"1\n")


@each_shell
@on_both_tiers
def test_nothing_passes_to_the_next_command(name, shells):
    shell = installed(name)
    look = 'set | grep -c "^left"; env; trap; umask; ulimit -n; pwd; alias; type f; ls /dev/fd/'
    before = shells.compare(look, shell=shell)
    change = (
        "left=1; export MORE=1; trap '' INT; umask 77; ulimit -n 20; cd /; alias a=b; f() { :; }"
    )
    shells.forked(f"{change}; exec 7</dev/null", shell=shell, env={"GIVEN": "1"})
    assert shells.compare(look, shell=shell) == before


SEARCH = """
import os, re, sys
process = f"/proc/{os.getppid()}"
memory, found = open(f"{process}/mem", "rb", buffering=0), set()
for line in open(f"{process}/maps"):
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    if line.split()[1] == "rw-p" and end - start < 1 << 24:
        memory.seek(start)
        found.update(re.findall(rb"canary-[a-z]+-end", memory.read(end - start)))
print(*sorted(word.decode() for word in found))
"""


@on_both_tiers
def test_its_memory_holds_nothing_of_earlier_commands(shells):
    shells.forked(": canary-script-end", env={"A": "a" * 5000 + "canary-variable-end"})
    run(shells.session, "true", "canary-program-end", env={"A": "canary-large-end" * 6000})
    found = shells.start(f"{python(SEARCH)}; :", env={"A": "canary-own-end"})
    assert found.ran.stdout == b"canary-own-end\n"


_TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=12)
_WORD = st.one_of(
    _TEXT.map(shlex.quote),
    st.sampled_from(['"$0"', '"$@"', "$#", "$?", "$-", '"$_"', '"$A"', "${#A}", "$v", "m*", "~"]),
)
_SIMPLE = st.one_of(
    st.builds("echo {} {}".format, _WORD, _WORD),
    st.builds("printf '%s|%5s\\n' {} {} >&2".format, _WORD, _WORD),
    st.builds("{}={}".format, st.sampled_from(["v", "export A", "IFS", "LC_ALL", "LANG"]), _WORD),
    st.builds("{} {}".format, st.sampled_from(["exit", "umask", "return"]), st.integers(0, 300)),
    st.builds("set {}".format, st.sampled_from(["-e", "-u", "-f", "-C", "-o pipefail", "-- a b"])),
    st.builds("trap {} {}".format, st.sampled_from(["''", "-", "'echo trap'"]), st.integers(0, 15)),
    # These are no commands, or no syntax.
    st.text("()<{}\"'`;\\#! \nq", max_size=6).map(lambda text: f"eval {shlex.quote(text)}"),
    st.sampled_from(
        [
            *("false", "absent", "shift", "cd /", "ulimit -n 40", "exec 5</dev/null", "read -r v"),
            *("env", "exec env", "trap", "umask", "{ cat /proc/$$/cmdline /proc/$$/environ; :; }"),
            *("grep ^Sig[BI] /proc/self/status", "ls /proc/self/fd"),
        ]
    ),
)
# No two parts run at once and write, so a script always prints the same.
_FORMS = [
    *("{}\n{}", "{} && {}", "{} || {}", "( {} ); {}", 'v="$( {} )"; {}', "if {}; then {}; fi"),
    *("for v in 1 2; do {}; done; {}", "( {} ) 2>&1 | cat; {}", "( {} ) & wait; {}"),
]
SCRIPTS = st.recursive(
    _SIMPLE,
    lambda inner: st.builds(str.format, st.sampled_from(_FORMS), inner, inner),
    max_leaves=8,
)


@each_shell
@on_both_tiers
def test_generated_scripts(name, shells):
    shell = installed(name)

    @settings(
        max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(SCRIPTS, st.lists(_TEXT, max_size=3), _TEXT, st.sampled_from(["", "C", "C.UTF-8", "xx"]))
    def check(script, arguments, value, locale):
        env = {"A": value, "LC_ALL": locale}
        shells.compare(script, *arguments, shell=shell, env=env, data=b"one\ntwo\n")

    check()
