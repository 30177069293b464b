"""The jobs that the soak mixes. Each yields its requests, is sent their results, and checks them.

A job that a cancel, a kill or a lost connection has reached is dropped at its next result.
"""

from authority.tools import ESCALATED, adding, writing
from patch.helpers import add, delete, heredoc, move, patch, update

JOBS = {}  # With how often each is chosen.


def job(weight):
    def register(function):
        JOBS[function] = weight
        return function

    return register


def tool(name, namespace=None, /, **arguments):
    return "tool.call", {"name": name, "namespace": namespace, "arguments": arguments}


def freeform(name, text):
    return "tool.call", {"name": name, "input": text}


def command(cmd, **arguments):
    return tool("exec_command", cmd=cmd, **{"yield_time_ms": 30_000, **arguments})


def ran(result):
    assert result["status"] == "completed", result["output"]
    return result["exec"]


def finish(result):
    """Follows a command to its exit. Gives the code and all the output."""
    now = ran(result)
    output = now["output"]
    while now["exit_code"] is None:
        now = ran((yield tool("write_stdin", session_id=now["process_id"], yield_time_ms=30_000)))
        output += now["output"]
    return now["exit_code"], output.replace("\r\n", "\n")


def run(cmd, **arguments):
    return (yield from finish((yield command(cmd, **arguments))))


def read_all(id, stream="stdout"):
    data, read = b"", {"eof": False}
    while not read["eof"]:
        params = {"process_id": id, "stream": stream, "offset": len(data), "wait": 30}
        read = yield "process.read", params
        data += read["data"]
    return data


def script(source):
    result = yield freeform("exec", source)
    texts = []
    while True:
        assert result["status"] == "completed", result["output"]
        if not isinstance(result["output"], str):
            texts += [item["text"] for item in result["output"][1:]]
        if result["script"]["state"] != "running":
            # A script also hears what was done for the calls beside it.
            notices = ("Set aside", "Changes to the workspace")
            return result["script"]["state"], [t for t in texts if not t.startswith(notices)]
        result = yield tool("wait", cell_id=result["script"]["cell_id"], yield_time_ms=30_000)


@job(30)
def plain_command(user, word):
    code = user.random.randrange(3)
    assert (yield from run(f"echo {word}; exit {code}")) == (code, f"{word}\n")


@job(6)
def slow_tree(user, word):
    tree = f"(sleep 0.0{user.random.randrange(10)} &); setsid sleep 0.02 & wait; echo {word}"
    assert (yield from run(tree)) == (0, f"{word}\n")


@job(5)
def command_on_a_terminal(user, word):
    assert (yield from run(f"test -t 0 && echo {word}", tty=True)) == (0, f"{word}\n")


@job(4)
def typing(user, word):
    tty = user.random.random() < 0.5
    cmd = "read line; echo got $line"
    id = ran((yield command(cmd, tty=tty, stdin=True, yield_time_ms=0)))["process_id"]
    typed = yield tool("write_stdin", session_id=id, chars=f"{word}\n", yield_time_ms=30_000)
    code, output = yield from finish(typed)
    assert code == 0 and output.endswith(f"got {word}\n")


@job(3)
def prompt_and_screen(user, word):
    cmd = "printf 'name? '; read line; echo hello $line; read"
    now = ran((yield command(cmd, tty=True, wait_for=r"name\? $")))
    assert now["waited_until"] == "match"
    id, wait = now["process_id"], {"wait_for": f"hello {word}", "yield_time_ms": 30_000}
    now = ran((yield tool("write_stdin", session_id=id, chars=f"{word}\n", screen=True, **wait)))
    assert now["output"].split() == ["name?", word, "hello", word]
    assert (yield "process.kill", {"process_id": id})["exit_code"] in (137, 143)


@job(2)
def long_output(user, word):
    method, params = command(f"seq 250000; echo {word}")
    code, output = yield from finish((yield method, params | {"stream": word[-1] in "05"}))
    assert code == 0 and "\n1\n2\n" in output and output.endswith(f"250000\n{word}\n")


@job(3)
def temporary_files(user, word):
    cmd = f"echo {word} | tee $(mktemp) /dev/shm/{word} > /tmp/{word}; cat /tmp/{word}"
    assert (yield from run(cmd)) == (0, f"{word}\n")


@job(3)
def background_child(user, word):
    stubborn = "trap '' TERM; " if user.random.random() < 0.2 else ""
    now = ran((yield command(f"{stubborn}setsid sleep 600 & echo {word}")))
    assert now["output"] == f"{word}\n" and now["process_id"]
    if user.random.random() < 0.7:  # The others are left to the end of the session.
        yield "process.kill", {"process_id": now["process_id"]}


@job(3)
def denied_write(user, word):
    code, output = yield from run(f"echo > {user.forbidden}/{word}")
    assert code == 1, output


@job(4)
def approval(user, word):
    """The user says yes, unless the justification asks for another answer."""
    decision = user.random.choice(["approved"] * 3 + ["denied", "abort"])
    extra = user.random.choice([ESCALATED, adding(writing(user.grantable))])
    file = user.grantable / word
    result = yield command(f"echo {word} > {file}", justification=decision, **extra)
    if decision == "approved":
        assert (yield from finish(result)) == (0, "")
        assert file.read_text() == f"{word}\n"
        file.unlink()
    else:
        assert result["status"] == {"denied": "rejected", "abort": "aborted"}[decision]
        assert not file.exists()


@job(1)
def refused_host(user, word):
    """The proxy refuses by name, and so looks nothing up."""
    code, output = yield from run(f"curl -s -o /dev/null -w %{{http_code}} http://{word}.invalid/")
    assert (code, output) == (0, "403")


@job(4)
def patches(user, word):
    first, second = user.workspace / word, user.workspace / f"{word}-moved"
    for change, file, text in [
        (add(word, "a", "b"), first, "a\nb\n"),
        (update(word, " a", "-b", "+c"), first, "a\nc\n"),
        (move(word, second.name, "-a"), second, "c\n"),
    ]:
        result = yield freeform("apply_patch", patch(change))
        assert result["status"] == "completed", result["output"]
        assert file.read_text() == text
    result = yield command(heredoc(delete(second.name)))
    assert result["status"] == "completed", result["output"]
    assert not first.exists() and not second.exists()


@job(1)
def diff(user, word):
    assert "diff" in (yield "patch.diff", {})
    yield "patch.mark", {}


@job(3)
def script_with_calls(user, word):
    source = f"""
        const [a, b] = await Promise.all([
            tools.exec_command({{cmd: "printf {word}", yield_time_ms: 30000}}),
            tools.echo({{word: "{word}"}}),
        ]);
        {"yield_control();" if user.random.random() < 0.3 else ""}
        store("last", b); text(a.output + b)"""
    assert (yield from script(source)) == ("completed", [word * 2])


@job(1)
def terminated_script(user, word):
    source = "yield_control(); await tools.exec_command({cmd: 'sleep 600', yield_time_ms: 30000})"
    cell = (yield freeform("exec", source))["script"]["cell_id"]
    assert (yield tool("wait", cell_id=cell, terminate=True))["script"]["state"] != "running"


@job(4)
def program(user, word):
    start = {"argv": ["sh", "-c", "cat; echo end >&2"], "stdin": True, "stream": word[-1] in "05"}
    id = (yield "process.start", start)["process_id"]
    data = word.encode() * user.random.choice([1, 1, 20_000])
    yield "process.write", {"process_id": id, "data": data, "close_stdin": True}
    assert (yield from read_all(id)) == data
    assert (yield from read_all(id, "stderr")) == b"end\n"
    assert (yield "process.wait", {"process_id": id})["exit_code"] == 0


@job(3)
def program_on_a_terminal(user, word):
    id = (yield "process.start", {"argv": ["sleep", "600"], "tty": True})["process_id"]
    yield "process.resize", {"process_id": id, "rows": 50, "cols": 132}
    assert id in [entry["process_id"] for entry in (yield "process.list", {})["processes"]]
    if user.random.random() < 0.5:
        assert (yield "process.kill", {"process_id": id})["exit_code"] in (137, 143)
    else:
        yield "process.signal", {"process_id": id, "signal": 2}
        assert (yield "process.wait", {"process_id": id})["exit_code"] == 130


@job(1)
def program_with_a_prompt(user, word):
    id = (yield "process.start", {"argv": ["cat"], "tty": True})["process_id"]
    expect = {"process_id": id, "data": f"{word}\n", "pattern": f"{word}\n{word}", "timeout": 60}
    assert (yield "process.expect", expect)["waited_until"] == "match"
    yield "process.write", {"process_id": id, "close_stdin": True}
    assert (yield "process.wait", {"process_id": id})["exit_code"] == 0


@job(1)
def program_that_times_out(user, word):
    id = (yield "process.start", {"argv": ["sleep", "600"], "timeout": 0.01})["process_id"]
    assert (yield "process.wait", {"process_id": id})["exit_code"] == 124


@job(5)
def dynamic_tool(user, word):
    assert (yield tool("echo", word=word))["output"] == word


@job(2)
def mcp_tool(user, word):
    result = yield tool("echo", "mcp__mock", word=word)
    assert result["status"] == "completed" and word in result["output"][1]["text"], result["output"]


@job(2)
def hooked_tool(user, word):
    result = yield tool("update_plan", plan=[{"step": word, "status": "pending"}])
    assert result["status"] == "completed" and result["context"] == ["seen"], result


@job(1)
def child_agent(user, word):
    result = yield tool("spawn_agent", "collaboration", task_name=word, message="go")
    assert result["status"] == "completed", result["output"]
    agents = (yield "agent.list", {})["agents"]
    [child] = [{"session": each["agent"]} for each in agents if each["path"].endswith(word)]
    method, params = command(f"echo {word}")
    assert ran((yield method, params | child))["output"] == f"{word}\n"
    yield "agent.finish", {"message": word, **child}
    yield "agent.receive", {}
    if user.random.random() < 0.8:  # The others close with their parent.
        yield "session.close", child


@job(2)
def mistake(user, word):
    wrong = [tool(word), tool("exec_command"), command("true", workdir=word)]
    assert (yield user.random.choice(wrong))["status"] == "failed"


@job(4)
def step(user, word):
    id = (yield "step.open", {})["step"]
    calls = [("exec_command", f'{{"cmd": "echo {word}", "yield_time_ms": 30000}}')] * 2
    calls.insert(user.random.randrange(3), ("echo", f'{{"word": "{word}"}}'))
    items = [{"type": "function_call", "name": name, "arguments": text} for name, text in calls]
    for result in (yield "step.dispatch", {"step": id, "items": items})["results"]:
        assert result["output"].split()[-1] == word
    if user.random.random() < 0.5:
        yield "step.close", {"step": id}


@job(1)
def new_settings(user, word):
    yield "session.update", {"provider": {"model": word}}
    assert (yield from run(f"echo {word}")) == (0, f"{word}\n")


@job(1)
def stale_view(user, word):
    """The host replaces a protected file, so the next command needs a new view."""
    (user.workspace / word).write_text("{}")
    (user.workspace / word).rename(user.workspace / ".mcp.json")
    assert (yield from run(f"echo {word}")) == (0, f"{word}\n")


@job(3)
def file_calls(user, word):
    path = f"{word}/note"
    yield "file.write", {"path": path, "data": word.encode()}
    assert (yield "file.read", {"path": path})["data"] == word.encode()
    copied = yield "process.run", {"argv": ["cat", path, "-"], "input": b"!"}
    assert copied["stdout"] == f"{word}!".encode()
    yield "file.remove", {"path": word, "recursive": True}


@job(2)
def undone_command(user, word):
    checkpoint = (yield "checkpoint.create", {})["checkpoint"]
    assert (yield from run(f"echo 1 >{word}")) == (0, "")
    yield "checkpoint.restore", {"checkpoint": checkpoint, "paths": [word]}
    assert not (user.workspace / word).exists()


@job(1)
def planted_file(user, word):
    assert (yield from run(f"mkdir {word}; echo {{}} >{word}/.mcp.json")) == (0, "")
    assert not (user.workspace / word / ".mcp.json").exists()
    (user.workspace / word).rmdir()
