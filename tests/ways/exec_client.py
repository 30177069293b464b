"""A client of Codex's exec-server protocol, and a conversation that touches each method."""

import base64
import contextlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def sandbox(cwd, *entries, network="restricted"):
    """Each entry is an access, and a path or the name of a special one."""
    listed = [{"access": access, "path": _place(place)} for access, place in entries]
    files = {"type": "restricted", "entries": listed}
    permissions = {"type": "managed", "file_system": files, "network": network}
    return {"permissions": permissions, "cwd": cwd.as_uri(), "windowsSandboxLevel": "disabled"}


def _place(place):
    if not isinstance(place, str):
        return {"type": "path", "path": place.as_uri()}
    if "*" in place:
        return {"type": "glob_pattern", "pattern": place}
    return {"type": "special", "value": {"kind": place}}


class ExecClient(subprocess.Popen):
    def __init__(self, argv, cwd, env):
        super().__init__(argv, cwd=cwd, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.cwd, self.told, self._count = cwd, [], 0
        self.call("initialize", clientName="test")
        self.send({"method": "initialized", "params": {}})

    def send(self, message):
        self.stdin.write(json.dumps(message).encode() + b"\n")
        self.stdin.flush()

    def call(self, method, /, **params):
        """The result, or the error."""
        self._count += 1
        self.send({"id": self._count, "method": method, "params": params})
        while (message := json.loads(self.stdout.readline())).get("id") != self._count:
            self.told.append(message)
        return message.get("result", message.get("error"))

    def start(self, name, *argv, **params):
        usual = {"cwd": self.cwd.as_uri(), "env": {"PATH": "/usr/bin:/bin"}, "tty": False}
        return self.call("process/start", processId=name, argv=argv, **usual | params)

    def finish(self, name):
        """The exit code, the output, and whether the sandbox denied something."""
        closed = ("process/closed", name)
        while not any((m.get("method"), m["params"]["processId"]) == closed for m in self.told):
            self.told.append(json.loads(self.stdout.readline()))
        told = [m["params"] for m in self.told if m["params"]["processId"] == name]
        told.sort(key=lambda each: each["seq"])  # Codex's own server may send them out of order.
        [end] = [each for each in told if "exitCode" in each]
        assert [each["seq"] for each in told] == list(range(1, len(told) + 1))
        output = b"".join(base64.b64decode(each.get("chunk", "")) for each in told)
        return end["exitCode"], output.decode(), end["sandboxDenied"]

    def run(self, script, **params):
        name = f"run-{self._count}"
        started = self.start(name, "/bin/sh", "-c", script, **params)
        assert "processId" in started, started
        return self.finish(name)


def _walk(**options):
    usual = {"maxDepth": 5, "maxDirectories": 9, "maxEntries": 99, "followDirectorySymlinks": False}
    return {"path": "a", "options": usual | options}


def _walked(*names, truncated=False):
    kinds = [(n, "file" if n in ("f", "b/g") else "directory") for n in names]
    entries = [{"path": f"a/{name}", "kind": kind} for name, kind in kinds]
    return {"entries": entries, "errors": [], "truncated": truncated}


# A method, its params, and the fields of its answer or the code of its error.
_FILE_CALLS = [
    ("initialize", {"clientName": "again"}, -32600),
    ("nonesuch", {}, -32601),
    ("environment/status", {}, {"status": "ready"}),
    ("fs/readFile", {}, -32602),
    ("fs/readFile", {"path": "a/l"}, {"dataBase64": "aGVsbG8="}),
    ("fs/readFile", {"path": "a"}, -32600),
    ("fs/readFile", {"path": "a/f/x"}, -32603),
    ("fs/getMetadata", {"path": "a/l"}, {"isFile": True, "isSymlink": True, "size": 5}),
    ("fs/getMetadata", {"path": "a/broken"}, -32004),
    ("fs/getMetadata", {"path": "a/l", "followSymlinks": False}, -32600),
    ("fs/canonicalize", {"path": "a/ld/g"}, {"path": "a/b/g"}),
    ("fs/canonicalize", {"path": "a/broken"}, -32004),
    (
        "fs/readDirectory",
        {"path": "a/ld"},
        {"entries": [{"fileName": "g", "isDirectory": False, "isFile": True}]},
    ),
    ("fs/walk", _walk(), _walked(".h", "b", "f", ".h/i", "b/g")),
    ("fs/walk", _walk(maxDepth=0), _walked(".h", "b", "f")),
    ("fs/walk", _walk(maxEntries=2), _walked(".h", "b", truncated=True)),
    ("fs/walk", _walk(maxDirectories=1), _walked(".h", "b", "f", truncated=True)),
    (
        "fs/walk",
        _walk(followDirectorySymlinks=True, pruneHiddenDirectories=True),
        _walked(".h", "b", "f", "ld", "b/g"),
    ),
    ("fs/open", {"handleId": "h", "path": "a/f"}, {"handleId": "h"}),
    ("fs/readBlock", {"handleId": "h", "offset": 0, "len": 5}, {"chunk": "aGVsbG8=", "eof": False}),
    ("fs/readBlock", {"handleId": "h", "offset": 3, "len": 5}, {"chunk": "bG8=", "eof": True}),
    ("fs/close", {"handleId": "h"}, {}),
    ("fs/readBlock", {"handleId": "h", "offset": 0, "len": 5}, -32004),
    ("fs/writeFile", {"path": "q/r/%C3%A9%20%FF", "dataBase64": "eA=="}, -32004),
    ("fs/createDirectory", {"path": "q/r", "recursive": False}, -32004),
    ("fs/createDirectory", {"path": "q/r"}, {}),
    ("fs/createDirectory", {"path": "q/r", "recursive": False}, -32603),
    ("fs/writeFile", {"path": "q/r/%C3%A9%20%FF", "dataBase64": "eA=="}, {}),
    ("fs/readFile", {"path": "q/r/%C3%A9%20%FF"}, {"dataBase64": "eA=="}),
    ("fs/remove", {"path": "q", "recursive": False}, -32603),
    ("fs/remove", {"path": "q"}, {}),
    ("fs/remove", {"path": "q"}, {}),
    ("fs/remove", {"path": "q", "force": False}, -32004),
    ("fs/copy", {"sourcePath": "a", "destinationPath": "c", "recursive": False}, -32600),
    ("fs/copy", {"sourcePath": "a", "destinationPath": "c", "recursive": True}, {}),
    ("fs/getMetadata", {"path": "c/l"}, {"isSymlink": True, "size": 5}),
]


def check_files(client):
    made = "mkdir -p a/b a/.h/i; cd a; printf hello >f; >b/g; ln -s f l; ln -s b ld; ln -s x broken"
    subprocess.run(made, shell=True, cwd=client.cwd, check=True)
    top = f"{client.cwd.as_uri()}/"
    for method, params, expected in _FILE_CALLS:
        params = {k: top + v if k.lower().endswith("path") else v for k, v in params.items()}
        answer = json.loads(json.dumps(client.call(method, **params)).replace(top, ""))
        expected = {"code": expected} if isinstance(expected, int) else {"code": None, **expected}
        assert {key: answer.get(key) for key in expected} == expected, (method, params, answer)


def check_processes(client):
    assert client.run("printf a; exit 3") == (3, "a", False)
    assert client.run("echo a; (sleep 0.1; echo b) &", tty=True)[1].startswith("a\r\n")
    assert client.run("head -c 3000000 /dev/zero")[1] == "\0" * 3_000_000
    policy = {"inherit": "core", "ignoreDefaultExcludes": True, "exclude": [], "includeOnly": []}
    assert (
        client.run("echo $A$B", envPolicy=policy | {"set": {"A": "1"}}, env={"B": "2"})[1] == "12\n"
    )
    assert client.run("echo $0", arg0="other")[1] == "other\n"
    assert client.start("absent", "nonesuch")["data"] == {"kind": "spawnNotFound"}

    def write(name, write_id, chunk="eAo="):
        return client.call("process/write", processId=name, chunk=chunk, writeId=write_id)["status"]

    client.start("head", "head", "-n2", pipeStdin=True)
    assert [write("head", "1"), write("head", "1"), write("head", "2", "eQo=")] == ["accepted"] * 3
    assert client.finish("head") == (0, "x\ny\n", False)
    read = client.call("process/read", processId="head")
    assert (read["exitCode"], read["closed"], read["chunks"][0]["seq"]) == (0, True, 1)
    assert client.start("head", "true")["code"] == -32600
    assert client.call("process/terminate", processId="head") == {"running": False}

    client.start("killed", "sleep", "100")
    assert (write("killed", "1"), write("absent", "1")) == ("stdinClosed", "unknownProcess")
    assert client.call("process/read", processId="killed", waitMs=10)["exited"] is False
    assert client.call("process/terminate", processId="killed") == {"running": True}
    assert client.finish("killed")[0] in (137, 143)
    client.start("interrupted", "sleep", "100")
    assert client.call("process/signal", processId="interrupted", signal="interrupt") == {}
    assert client.finish("interrupted")[0] == 130
    assert client.call("process/read", processId="absent")["code"] == -32600


class _Echo(BaseHTTPRequestHandler):
    """Answers with the status that the path names. /hold sends its end only when it is let go."""

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(int(self.path[1:]) if self.path[1:].isdigit() else 200)
        self.send_header("Location", "/")
        self.end_headers()
        self.wfile.write(f"{self.command} {self.headers['X-A']} ".encode("latin-1") + body)
        if "?" in self.path:
            seen = (self.path, self.headers["Authorization"], self.headers["Content-Type"])
            self.wfile.write(" {} {} {}".format(*seen).encode())
        if self.path == "/hold":
            self.server.go.wait()

    def do_GET(self):
        self.do_POST()


@contextlib.contextmanager
def echo_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Echo) as server:
        server.go = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.go.set()
            server.shutdown()


def check_http(client, server):
    url = f"http://127.0.0.1:{server.server_port}"

    def post(path, **params):
        headers = [{"name": "x-a", "value": "a"}]
        usual = {"method": "POST", "url": url + path, "headers": headers, "bodyBase64": "eA=="}
        answer = client.call("http/request", requestId="r", **usual | params)
        return answer.get("code") or (answer["status"], base64.b64decode(answer["bodyBase64"]))

    def delta():
        told = client.told.pop() if client.told else json.loads(client.stdout.readline())
        return [told["params"][key] for key in ("seq", "deltaBase64", "done", "error")]

    assert post("/404") == (404, b"POST a x")
    assert post("/307") == (200, b"POST a x") and post("/302") == (200, b"GET a ")
    assert post("/307", redirectPolicy="stop") == (307, b"POST a x")
    with_login = url.replace("//", "//me:p%40@") + "/é a?q=%41"
    assert post("", url=with_login) == (200, b"POST a x /%C3%A9%20a?q=%41 Basic bWU6cEA= None")
    assert post("/", headers=[{"name": "x-a", "value": "☃"}]) == (200, "POST ☃ x".encode())
    assert post("", url="file:///dev/null") == post("", method="a b") == -32602
    assert post("/hold", timeoutMs=1) == -32603
    client.told.clear()
    assert post("/hold", streamResponse=True) == (200, b"")
    assert delta() == [1, base64.b64encode(b"POST a x").decode(), False, None]
    server.go.set()
    assert delta() == [2, "", True, None]
