"""Extensions, found as entry points on a real daemon's path."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from corral_daemon.base import limits
from harness import RpcError, until

EXAMPLE = Path(__file__).parents[2] / "examples/extension"
HEADER = "import os, time, trio\nfrom corral.extension import *\n"
GOOD = """
@tool
def greet(name: str):
    return f"hello {name}"

def setup(options):
    return Extension(tools=[greet])
"""


@pytest.fixture
def site(root):
    (root / "site").mkdir()
    return root / "site"


@pytest.fixture
def daemon(start_daemon, site):
    return start_daemon(PYTHONPATH=str(site))


@pytest.fixture
def install(site):
    def install(name, source):
        (site / f"ext_{name}.py").write_text(HEADER + textwrap.dedent(source))
        (info := site / f"ext_{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: ext_{name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[corral.extensions]\n{name} = ext_{name}:setup\n")

    return install


def enable(daemon, **sections):
    daemon.config.mkdir(parents=True, exist_ok=True)
    (daemon.config / "config.toml").write_text(
        "".join(
            f"[extensions.{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items())
            for name, keys in sections.items()
        )
    )


def explained(session, name):
    return session.call("tool.explain", name=name)["tools"]


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def test_the_example_works_once_installed(daemon, root, site):
    source = shutil.copytree(EXAMPLE, root / "example")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", site, source], check=True)
    log = root / "slow.jsonl"
    enable(daemon, timekeeper={"timezone": "Asia/Tokyo", "slow_log": str(log), "slow_seconds": 0})
    session = daemon.session()

    session.exec("true")
    for arguments, offset in [({}, "+09:00"), ({"timezone": "UTC"}, "+00:00")]:
        told = json.loads(session.tool("now", arguments, namespace="clock")["output"])
        assert told["time"].endswith(offset)
    wrong = session.tool("now", {"timezone": "Mars/Olympus"}, namespace="clock")
    assert wrong["status"] == "failed" and "Mars/Olympus" in wrong["output"]
    assert "the extension timekeeper" in daemon.cli("tools", "--explain", "clock.now").stdout

    daemon.stop()
    logged = [json.loads(line) for line in lines(log)]
    assert [call["status"] for call in logged] == ["completed"] * 3 + ["failed"]
    assert (logged[0]["session"], logged[0]["input"]["cmd"]) == (session.id, "true")


def test_only_what_is_enabled_is_loaded_and_once_for_its_options(daemon, root, install):
    marks = root / "marks"
    source = f"""
    print("import", file=open({str(marks)!r}, "a", 1))
    def setup(options):
        print(options, file=open({str(marks)!r}, "a", 1))
        return Extension()
    """
    install("marker", source)
    assert explained(daemon.session(), "marker")[0]["state"] == "unknown"
    enable(daemon, marker={"enabled": False})
    assert explained(daemon.session(), "marker")[0]["state"] == "off"
    assert not marks.exists()
    for size in (1, 1, 2):
        enable(daemon, marker={"size": size, "enabled": True})
        daemon.session()
    assert lines(marks) == ["import", "{'size': 1}", "{'size': 2}"]
    enable(daemon, marker={"enabled": "no"})
    with pytest.raises(RpcError, match=r"extensions\.marker\.enabled"):
        daemon.session()


def test_a_broken_one_is_explained_and_costs_no_other(daemon, install):
    broken = {
        "syntax": ("def (", "SyntaxError"),
        "raises": ("def setup(options): raise KeyError('token')", "KeyError: 'token'"),
        "exits": ("raise SystemExit(2)", "SystemExit: 2"),
        "empty": ("def setup(options): pass", "returned NoneType"),
        "plain": ("def setup(options): return Extension(tools=[len])", "not decorated"),
        "awaits": ("def setup(o): return Extension(on_start=trio.sleep)", "plain function"),
    }
    for name, (source, _) in broken.items():
        install(name, source)
    install("good", GOOD.replace("[greet]", "[tool(greet.function, name='no good'), greet]"))
    enable(daemon, **{name: {} for name in [*broken, "missing", "good"]})
    session = daemon.session()
    for name, (_, reason) in {**broken, "missing": (None, "not installed")}.items():
        [entry] = explained(session, name)
        assert entry["state"] == "unavailable" and reason in entry["reason"]
        assert reason in daemon.log()
    unknown, *unavailable = explained(session, "wave")
    assert unknown["state"] == "unknown"
    assert [entry["name"] for entry in unavailable] == [*broken, "missing"]
    assert explained(session, "no good")[0]["state"] == "invalid"
    assert session.tool("greet", {"name": "you"})["output"] == "hello you"

    install("missing", GOOD.replace("greet", "wave"))
    assert daemon.session().tool("wave", {"name": "again"})["output"] == "hello again"


def test_one_that_is_slow_to_load_joins_later(daemon, root, install):
    install("slow", f"while not os.path.exists({str(root / 'go')!r}): time.sleep(0.01)\n{GOOD}")
    enable(daemon, slow={})
    session = daemon.session()
    assert session.output("echo hi") == "hi\n"
    assert "still loading" in explained(session, "slow")[0]["reason"]
    (root / "go").touch()
    until(lambda: explained(session, "greet")[0]["state"] == "listed")


def test_its_place_in_the_registry(daemon, install):
    install("good", GOOD.replace("[greet]", "[greet, tool(greet.function, name='update_plan')]"))
    enable(daemon, good={})
    session = daemon.session(dynamic_tools=[{"name": "greet"}])
    for name, winner in [("greet", "the extension good"), ("update_plan", "core")]:
        won, lost = explained(session, name)
        assert (won["origin"], lost["state"]) == (winner, "collision")
    assert daemon.session(restricted=True).tool("greet", {"name": "x"})["status"] == "failed"


def test_tools_that_block_raise_or_await(daemon, install):
    source = """
    @tool(parallel=True)
    def block(call: ToolCall):
        open(f"{call.cwd}/begun", "w").close()
        call.cancelled.wait()
        open(f"{call.cwd}/cancelled", "w").close()

    @tool(parallel=True)
    async def nap(seconds: float):
        await trio.sleep(seconds)
        return [seconds]

    @tool
    def leave():
        raise KeyboardInterrupt

    def setup(options):
        return Extension(tools=[block, nap, leave])
    """
    install("odd", source)
    enable(daemon, odd={})
    session = daemon.session()
    calls = {
        "a": session.begin("block", {}, call_id="a"),
        "b": session.begin("nap", {"seconds": 600}, call_id="b"),
    }
    until((daemon.workspace / "begun").exists)
    assert session.tool("nap", {"seconds": 0})["output"] == "[0.0]"
    for call_id, request in calls.items():
        session.call("tool.cancel", call_id=call_id)
        assert session.client.answer(request)["status"] == "aborted"
    until((daemon.workspace / "cancelled").exists)
    left = session.tool("leave", {})
    assert (left["status"], left["output"]) == ("failed", "KeyboardInterrupt")
    assert "the extension odd failed in leave" in daemon.log()


def test_a_stuck_or_failing_listener_holds_up_nobody(daemon, root, install):
    source = """
    def setup(options):
        def note(call):
            while not os.path.exists(options["after"]):
                time.sleep(0.01)
            with open(options["log"], "a") as log:
                print(type(call).__name__, call.call_id, file=log)
            if call.call_id == "0":
                raise ValueError("oops")
        return Extension(on_start=note, on_finish=note)
    """
    install("stuck", source)
    install("quick", source)
    stuck, quick, go = root / "stuck", root / "quick", root / "go"
    enable(
        daemon, stuck={"after": str(go), "log": str(stuck)}, quick={"after": "/", "log": str(quick)}
    )
    session = daemon.session()
    count = limits.EXTENSION_BACKLOG // 2 + 5
    for number in range(count):
        assert session.tool("update_plan", {"plan": []}, call_id=str(number))["output"]
    heard = [f"Call{kind} {n}" for n in range(count) for kind in ("Started", "Finished")]
    until(lambda: lines(quick) == heard, 60)
    assert not stuck.exists()
    go.touch()
    until(lambda: lines(stuck) == heard[: limits.EXTENSION_BACKLOG], 60)
    assert "stuck are too slow" in daemon.log() and "ValueError: oops" in daemon.log()


def test_its_web_search_takes_the_place_of_the_hosted_one(daemon, install):
    install("good", GOOD.replace("greet", "web_search"))
    enable(daemon, good={})
    session = daemon.session(provider={"web_search": True}, strict_collisions=True)
    menu = session.call("step.open")["tools"]
    assert menu[-1]["name"] == "web_search" and all(t["type"] != "web_search" for t in menu)
    assert session.tool("web_search", {"name": "web"})["output"] == "hello web"


PER_STEP = """
@tool
def count(call: ToolCall):
    call.store["calls"] += 1
    return call.store["calls"]

@tool(namespace="web")
def run(): ...

@tool(namespace="image_gen")
def imagegen(): ...

def choose(step):
    step.store["calls"] = 10
    return {"big": [count], "": []}[step.settings["provider"]["model"]]

def setup(options):
    return Extension(tools=[run, imagegen], choose_tools=choose)
"""


def test_tools_follow_the_step(daemon, install):
    install("per_step", PER_STEP)
    enable(daemon, per_step={})
    session = daemon.session()

    def offered(**settings):
        session.call("session.update", **settings)
        names = {each.get("name", each["type"]) for each in session.call("step.open")["tools"]}
        return names & {"count", "web", "web_search", "image_gen"}

    assert offered(provider={"web_search": True, "images": False}) == {"web"}
    assert offered(provider={"model": "raises"}) == {"web", "image_gen"}
    off = {"web_search": "disabled", "features": {"image_generation": False}}
    assert offered(provider={"model": "big"}, **off) == {"count"}
    first, second = (session.call("step.open")["step"] for _ in range(2))
    counts = [session.tool("count", {}, step=step)["output"] for step in (first, second, first)]
    assert counts == ["11", "11", "12"]
    searching = {"provider": {"web_search": True}, "web_search": "live"}
    assert offered(allowed_tools=["web_search"], **searching) == {"web_search"}
