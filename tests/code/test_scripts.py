import re
from pathlib import Path

import pytest

from pictures import DATA, PNG, URL


def test_the_layout_of_a_result(scripts):
    silent = scripts.script("1 + 1").result
    assert re.fullmatch(r"Script completed\nWall time \d+\.\d seconds\nOutput:\n", silent["output"])
    assert silent["item"]["type"] == "custom_tool_call_output"
    assert silent["script"] == {"cell_id": "1", "state": "completed"}
    source = r"for (const v of ['é\0😀', {a: [1]}, null, undefined, 2n, '\ud800']) text(await v)"
    assert scripts.texts(source) == ["é\0😀", '{"a":[1]}', "null", "undefined", "2", "\ufffd"]


def test_globals_are_fresh_and_few(scripts):
    scripts.texts("globalThis.left = 1; Array.prototype.extra = 1; tools.alone = 1")
    names = ("left", "[].extra", "console", "require", "fetch", "std", "os", "host_send")
    assert {scripts.value(f"typeof {name}") for name in names} == {"undefined"}
    assert scripts.value("typeof tools.alone") == "function"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\nlet = = 1", r"SyntaxError.*:2:"),
        ("\ufeff// @exec: {}\r\nawait 0;\r\nnull.x", r"TypeError.*:3:"),
        ("throw {code: 7}", r'^{"code":7}$'),
        ("throw ''", "^$"),
        ("import 'os'", "could not load module"),
        ("await import('std')", "could not load module"),
        ("(function f() { f() })()", "call stack"),
        ("await new Promise(() => {})", "nothing is left to settle"),
        ("await new Promise(() => setTimeout(() => { throw Error('late') }))", "Error: late"),
        ("image('https://example.invalid/a.png')", "data: URL"),
        ("image('data:image/png;base64,?')", "data: URL"),
        ("image('data:image/png;base64,AAAA')", "not a PNG"),
        ("await tools.update_plan({plan: []}); tools.absent()", "There is no tools.absent"),
        ("text('x'.repeat(33 << 20))", "too large"),
    ],
)
def test_errors(scripts, source, expected):
    assert re.search(expected, scripts.error(source), re.DOTALL)
    assert scripts.texts("text('next')") == ["next"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (" ", "empty"),
        ('// @exec: {"speed": 1}\n1', "speed"),
        ("// @exec: x\n1", "JSON object"),
        ("```js\n1\n```", "Markdown"),
    ],
)
def test_bad_input(scripts, source, expected):
    result = scripts.script(source).result
    assert result["status"] == "failed" and expected in result["output"]


def test_output_before_a_failure_is_kept(scripts):
    assert scripts.script("text('a'); throw 'b'").texts == ["a", "Script error:\nb"]


def test_exit_cannot_be_caught(scripts):
    assert scripts.texts("text('a'); try { exit() } catch { text('b') } for (;;);") == ["a"]
    assert scripts.texts("text('next')") == ["next"]


def test_timers(scripts):
    source = """
        setTimeout(text, 1e9, 'never');
        clearTimeout(setTimeout(text, 0, 'cleared'));
        setTimeout(text, 0, 'first');
        setTimeout(text, 20, 'second');
        await new Promise(done => setTimeout(done, 30))"""
    assert scripts.texts(source) == ["first", "second"]


def test_the_store_is_the_sessions(scripts, open_scripts):
    scripts.script("store('k', {n: [1, '\\ud800']}); store('gone', 1); store('gone'); throw 1")
    assert scripts.value("[load('k'), typeof load('gone')]") == [{"n": [1, "\ud800"]}, "undefined"]
    assert open_scripts().value("typeof load('k')") == "undefined"


def test_a_full_store_loses_nothing(scripts):
    assert "16 MiB" in scripts.error("store('k', 1); store('k', 'x'.repeat(17 << 20))")
    assert "4096 keys" in scripts.error("for (let i = 0; ; i++) store(i, i)")
    assert scripts.texts("store(0); store('new', 2); text(load('k') + load('new'))") == ["3"]


def test_images(scripts, workspace):
    (workspace / "a.png").write_bytes(PNG)
    source = f"""image('{URL}'); image(await tools.view_image({{path: 'a.png'}}));
        image({{type: 'image', mimeType: 'image/jpg', data: '{DATA}'}})"""
    item = {"type": "input_image", "image_url": URL, "detail": "high"}
    assert scripts.texts(source) == [item] * 3
    assert "32 images" in scripts.error(f"for (;;) image('{URL}')")


def test_long_output_loses_its_middle(scripts):
    (shown,) = scripts.texts("for (let i = 0; i < 30000; i++) text(i)")
    assert "\n0\n1\n" in shown and shown.endswith("\n29999") and len(shown) < 41_000
    assert "\n15000\n" in Path(re.search(r"/\S+", shown)[0].rstrip(".)")).read_text()
    (shown,) = scripts.texts("text('x'.repeat(100))", pragma={"max_output_tokens": 5})
    assert shown.endswith("x" * 10 + "…20 tokens truncated…" + "x" * 10)


def test_wait_returns_what_is_new(scripts):
    ran = scripts.script("text('a'); yield_control(); text(await tools.alone())")
    assert (ran.status, ran.texts) == ("Script running with cell ID 1", ["a"])
    assert scripts.wait("1", yield_time_ms=0)[:2] == ("Script running with cell ID 1", [])
    scripts.client.reply(scripts.client.request()[0], {"output": "b"})
    assert scripts.wait("1")[:2] == ("Script completed", ["b"])
    assert scripts.wait("1").status == "wait failed: no script has the cell ID '1'"


def test_a_busy_script_yields_and_can_be_terminated(scripts):
    ran = scripts.script("for (;;);", pragma={"yield_time_ms": 200})
    assert ran.status == "Script running with cell ID 1"
    assert scripts.wait("1", terminate=True).status == "Script terminated"
