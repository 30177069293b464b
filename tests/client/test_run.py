"""`corral run` behaves like the command that it runs."""

import os
import random
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

PIPE = subprocess.PIPE


def shell(script):
    return "run", "--", "bash", "-c", script


def test_streams_pass_byte_for_byte(user):
    data = random.Random(1).randbytes(5_000_000)
    result = user.corral(*shell(r"cat; printf '\0\377\e[1m\r' >&2; exit 7"), input=data)
    assert (result.returncode, result.stderr) == (7, b"\0\377\x1b[1m\r")
    assert result.stdout == data


def test_non_blocking_streams_lose_nothing(user):
    data = random.Random(2).randbytes(1_000_000)
    script = (
        "import os, sys; os.set_blocking(0, False); os.set_blocking(1, False);"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    argv = sys.executable, "-c", script, *user.command, "run", "--", "cat"
    with user.spawn(*argv, stdin=PIPE) as process:
        assert process.communicate(data) == (data, b"")


def test_the_command_sees_the_callers_world(user):
    folder = os.fsencode(user.workspace) + b"/caf\xe9"
    os.mkdir(folder)
    script = 'printf "%s|" "$0" "$ODD" "$(pwd -P)" "$TERM" "${NO_COLOR-}" "${LC_CTYPE-}"; umask'
    env = {"ODD": os.fsdecode(b"\xfe"), "TERM": "vt100", "NO_COLOR": "", "LANG": "C"}
    env.update(LC_CTYPE="C", LC_ALL="")
    result = user.corral(*shell(script), b"\xff", cwd=folder, env=env, umask=0o027)
    assert result.stdout == b"\xff|\xfe|" + folder + b"|vt100||C|0027\n"


def test_secrets_stay_out_unless_the_sandbox_is_off(user):
    argv, env = ("--", "printenv", "SERVICE_API_KEY"), {"SERVICE_API_KEY": "hush"}
    assert user.corral("run", *argv, env=env).stdout == b""
    assert user.corral("run", "--profile=danger-full-access", *argv, env=env).stdout == b"hush\n"


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (shell("kill -KILL $$"), 137, b""),
        (("run", "--timeout", "0.2", "--", "sleep", "600"), 124, b""),
        (("run", "--", "no-such-program"), 127, b"no-such-program"),
        (("run", "--", "make && make test"), 127, b"sh -c"),
        (("run", "--", "CI=1", "make"), 127, b"sh -c"),
        (("run", "--publish", "65536", "--", "true"), 125, b"not a port"),
        (("run", "--", "/etc/passwd"), 126, b"/etc/passwd"),
        (("run", "--profile", "no-such-profile", "--", "true"), 125, b"no-such-profile"),
        (("run", "--timeout", "nan", "--", "true"), 125, b"--timeout"),
        (("run", "--write", "", "--", "true"), 125, b"empty"),
        (("run", "--wrong", "--", "true"), 125, b"--wrong"),
        (("run", "--"), 125, b"required"),
        (("run", "test", "--tty", "=", "--tty"), 0, b""),
        (("run", "--timeout=60", "--", "test", "--", "=", "--"), 0, b""),
    ],
)
def test_exit_statuses(user, arguments, status, complaint):
    result = user.corral(*arguments)
    assert (result.returncode, result.stdout) == (status, b"")
    assert complaint in result.stderr if complaint else result.stderr == b""


def test_write_widens_the_profile(user):
    outside = user.root / "outside"
    outside.mkdir()
    touch = "--", "touch", "../outside/file"
    assert user.corral("run", *touch).returncode == 1
    assert not (outside / "file").exists()
    options = "--profile", "read-only", "--write", "../outside"
    assert user.corral("run", *options, *touch).returncode == 0
    assert (outside / "file").exists()
    assert user.corral("run", *options, "--", "touch", "here").returncode == 1


def test_a_path_that_goes_up_from_a_link_is_refused_with_both_its_meanings(user):
    (user.root / "far/inner").mkdir(parents=True)
    (user.root / "link").symlink_to("far/inner")
    result = user.corral("run", "--write", "../link/../x", "--", "true")
    assert result.returncode == 125
    assert f"Name {user.root}/far/x or {user.root}/x,".encode() in result.stderr


def test_a_profile_file_is_sent_as_its_absolute_path(newcomer, mock):
    with newcomer.start("run", "--profile", "mine.toml", "--", "true"):
        _, _, method, [params] = mock.next()
    assert (method, params["profile"]) == ("session.open", f"{newcomer.workspace}/mine.toml")


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2"])
def test_signals_are_forwarded(user, name):
    script = f"trap 'echo caught; exit 9' {name}; echo ready; while :; do sleep 0.05; done"
    # The tests themselves may run with the signal ignored, as under nohup.
    with user.spawn("env", "--default-signal", *user.command, *shell(script)) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert (process.stdout.read(), process.wait()) == (b"caught\n", 9)


def test_an_ignored_signal_is_not_forwarded(user):
    with user.spawn("nohup", *user.command, *shell("echo ready; exec sleep 600")) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM


def test_suspending_suspends_the_command(user, until):
    with user.start(*shell("echo ready; exec sleep 600"), process_group=0) as process:
        process.stdout.readline()
        [command] = until(lambda: user.processes("sleep", "600"))
        both = [psutil.Process(process.pid), command]
        process.send_signal(signal.SIGTSTP)
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both))
        process.send_signal(signal.SIGCONT)
        until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in both))
    until(lambda: not user.processes("sleep", "600"))


def test_a_signal_works_while_nobody_reads_the_output(user, until):
    with user.start("run", "--", "cat", "/dev/zero") as process:
        process.stdout.read(1)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    until(lambda: not user.processes("cat", "/dev/zero"))


def test_closing_the_output_ends_the_command(user):
    with user.start("run", "--", "yes") as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (128 + signal.SIGPIPE, b"")
    assert not user.processes("yes")


def test_output_that_cannot_be_written_is_a_failure(user):
    with open("/dev/full", "wb") as full:
        result = user.corral("run", "--", "echo", "hi", stdout=full)
    assert result.returncode == 125 and b"No space left" in result.stderr


def test_closed_standard_streams_are_harmless(newcomer):
    script = f"{shlex.join([*newcomer.command, *shell('cat; echo out; exit 4')])} <&- >&- 2>&-"
    with newcomer.spawn("bash", "-c", script) as process:
        assert process.wait() == 4


def test_unread_input_holds_back_its_producer_but_not_the_output(user, until):
    script = "until [ -e go ]; do sleep 0.01; done; echo done"
    with open(user.workspace / "input", "w+b") as source:
        source.truncate(1 << 30)
        with user.start(*shell(script), stdin=source) as process:
            until(lambda: os.lseek(source.fileno(), 0, os.SEEK_CUR))
            (user.workspace / "go").touch()
            assert process.communicate() == (b"done\n", b"")
        assert os.lseek(source.fileno(), 0, os.SEEK_CUR) < 8 << 20


def test_nothing_survives(user):
    script = "setsid sleep 601 & until grep -q sleep /proc/$!/comm; do :; done; echo up"
    assert user.corral(*shell(script)).stdout == b"up\n"
    assert not user.processes("sleep", "601")


def test_losing_the_daemon_is_corrals_own_failure(newcomer):
    with newcomer.start(*shell("echo ready; sleep 600")) as process:
        process.stdout.readline()
        newcomer.daemons()[0].kill()
        assert process.wait() == 125
        assert b"daemon" in process.stderr.read()


def test_the_fast_path_imports_little(user):
    user.corral("run", "--", "true")
    # -S keeps out what an editable install imports, which would hide the same imports here.
    roots = [os.path.dirname(sys.modules[name].__path__[0]) for name in ("corral", "msgpack")]
    script = "from corral.cli import main; main()"
    argv = sys.executable, "-S", "-X", "importtime", "-c", script, "run", "--", "true"
    with user.spawn(*argv, env={"PYTHONPATH": os.pathsep.join(roots)}, text=True) as process:
        modules = {line.split("|")[-1].strip() for line in process.stderr}
        assert process.wait() == 0
    packages = {module.split(".")[0] for module in modules}
    assert {"corral", "msgpack"} <= packages
    slow = "argparse dataclasses enum json re rich subprocess threading trio typing corral_daemon"
    assert not packages & set(slow.split())
