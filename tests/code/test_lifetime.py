import psutil
import pytest

from harness import is_alive, until

SLEEP = "tools.exec_command({cmd: 'sleep 7301', yield_time_ms: 30000})"


def hosts(daemon):
    def is_host(process):
        try:
            return any(word.endswith("code/host/main.py") for word in process.cmdline())
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_host, daemon.descendants()))


@pytest.mark.parametrize("way", ["end", "terminate", "cancel", "cancel wait", "close", "kill"])
def test_calls_end_with_their_script(open_scripts, own_daemon, way):
    scripts = open_scripts(own_daemon)
    source = f"{SLEEP}; store('k', 1); await tools.shared()"
    if way in ("terminate", "cancel wait"):
        cell = scripts.background(source)
    else:
        request = scripts.launch(source, call_id="it")
    (sleep,) = until(lambda: own_daemon.descendants("sleep", "7301"))
    asked, _, _ = scripts.client.request()
    (host,) = hosts(own_daemon)
    if way == "end":
        scripts.client.reply(asked, {"output": ""})
        assert scripts.read(request).texts == ["Calls cancelled, as the script ended first: 1"]
    elif way == "terminate":
        assert scripts.wait(cell, terminate=True).status == "Script terminated"
    elif way == "kill":
        host.kill()
        assert "ended unexpectedly, with code 137" in scripts.read(request).texts[-1]
    elif way == "close":
        scripts.call("session.close")
        assert scripts.read(request).result["status"] == "aborted"
    else:
        if way == "cancel wait":
            request = scripts.begin("wait", {"cell_id": cell, "yield_time_ms": 60_000}, "it")
            scripts.client.event("call.start", call_id="it")
            scripts.asked()
        scripts.call("tool.cancel", call_id="it")
        assert scripts.read(request).result["status"] == "aborted"
    assert not is_alive(sleep)
    assert is_alive(host) == (way == "end")
    if way != "close":
        assert scripts.value("load('k')") == 1


def test_closing_leaves_nothing(open_scripts, own_daemon):
    scripts = open_scripts(own_daemon)
    scripts.background(f"for (;;) await {SLEEP}.catch(() => {{}})")
    scripts.texts("1")
    until(lambda: own_daemon.descendants("sleep", "7301"))
    assert len(hosts(own_daemon)) == 2
    scripts.call("session.close")
    assert own_daemon.descendants() == []


def test_the_host_stays_warm_and_is_replaced_if_it_dies(open_scripts, own_daemon):
    scripts = open_scripts(own_daemon)
    scripts.texts("1")
    (host,) = hosts(own_daemon)
    for _ in range(150):
        scripts.texts("globalThis.kept = new Uint8Array(1 << 20).fill(1); tools.update_plan({})")
    assert hosts(own_daemon) == [host]
    host.kill()
    assert scripts.texts("text('next')") == ["next"]


@pytest.mark.parametrize(
    "source",
    ["for (;;) try { for (;;); } catch {}", "while (1) await 0", "/(a+)+b/.test('a'.repeat(99))"],
)
def test_processor_time_ends_only_the_script_that_used_it(open_scripts, source):
    scripts = open_scripts(script_limits={"cpu_seconds": 0.2})
    other = scripts.background("text(await tools.shared())")
    assert scripts.error(source) == "the script used up its 0.2 s of processor time"
    scripts.client.reply(scripts.client.request()[0], {"output": "alive"})
    assert scripts.wait(other).texts == ["alive"]


def test_waiting_is_not_processor_time(open_scripts):
    scripts = open_scripts(script_limits={"cpu_seconds": 0.2})
    source = """await new Promise(done => setTimeout(done, 300));
        text((await tools.exec_command({cmd: 'sleep 0.3'})).exit_code)"""
    assert scripts.texts(source) == ["0"]


@pytest.mark.parametrize(
    "source",
    [
        "new ArrayBuffer(1 << 30)",
        "const all = []; for (;;) all.push({a: [1]})",
        "let list; for (;;) list = {list}",
        "const all = []; for (;;) all.push(await {a: [1]})",
        "globalThis.all = []; await 0; for (;;) all.push('x'.repeat(99) + all.length)",
    ],
)
def test_memory(open_scripts, source):
    scripts = open_scripts(script_limits={"memory_mib": 16})
    assert scripts.error(source).endswith("A script may use 16 MiB.")
    scripts.call("session.update", script_limits={})
    assert scripts.value("new ArrayBuffer(32 << 20).byteLength") == 32 << 20


def test_live_scripts_are_limited(scripts):
    cells = [scripts.background("await new Promise(d => setTimeout(d, 1e9))") for _ in range(16)]
    assert scripts.script("1").status.startswith("exec failed: 16 scripts are running (cells 1, 2")
    scripts.wait(cells[0], terminate=True)
    assert scripts.texts("text('room')") == ["room"]
