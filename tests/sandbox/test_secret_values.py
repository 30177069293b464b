"""Secrets are known by their values too, in variables and in files. All of these are made up."""

import base64
import configparser
import json
import random
import string
import subprocess
import tomllib
from xml.etree import ElementTree

import pytest

from corral_daemon.policy.secrets.files import with_stand_ins, without_secrets
from corral_daemon.policy.secrets.values import stand_in
from sandbox.tools import on_hosts

S = "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=36))
KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{S}\n{S}\n-----END RSA PRIVATE KEY-----"
SECRET = {
    "OP_SESSION_my": "abc",
    "BW_SESSION": "abc",
    "CI_JOB_JWT": "abc",
    "STORAGE_CONNECTION_STRING": "abc",
    "DATABASE_URL": "postgres://app:hunter2@db.example.invalid/app",
    "CACHE": "redis://:p@ss@cache.example.invalid:6379",
    "REMOTE": f"https://{S}@git.example.invalid/a.git",
    "DB": "Server=db.example.invalid;User Id=a;Password=hunter2",
    "JDBC": "jdbc:mysql://db.example.invalid/a?user=a&password=hunter2",
    "DEPLOY": KEY,
    "GITHUB": "ghp" + f"_{S}",
    "MODEL": "sk" + f"-ant-api03-{S}",
    "CLOUD": "AKIA" + S.upper()[:16],
    "ME": f"eyJ{S}.eyJ{S}.{S}",
    "NOTIFY": f"https://hooks.example.invalid/services/T0/B0/{S}",
    "APP_SESSION": S,
    "OTEL": f"Authorization=Bearer {S}",
    "MAIL": "smtp://me@example.invalid:hunter2@mail.example.invalid:587",
    "QUEUE": "amqp://app:hun/ter2=@queue.example.invalid/app",
    "ORACLE": "jdbc:oracle:thin:app/hunter2@db.example.invalid:1521/app",
    "MAPS": f"https://maps.example.invalid/?key={S}",
    "JAVA_OPTS": "-Xmx1g -Ddb.password=hunter2",
    "SERVICES": '{"db": {"password": "hunter2"}}',
    "ENCODED": base64.b64encode(KEY.encode()).decode(),
    "BOT": f"123456789:AA{S[:33]}",
}
PLAIN = {
    "LOCAL_URL": "postgres://app:hunter2@localhost:5432/app",
    "ORIGIN": "ssh://git@git.example.invalid/a.git",
    "SCOPED": "https://npm.example.invalid:4873/@acme/a@next.tgz",
    "PINNED": "git+ssh://git@git.example.invalid:acme/a@v1.2",
    "MAVEN_OPTS": "-Djavax.net.ssl.trustStorePassword=changeit",
    "ROOTS": base64.b64encode(KEY.replace("RSA PRIVATE KEY", "CERTIFICATE").encode()).decode(),
    "XDG_SESSION_ID": "4",
    "DESKTOP_SESSION": "gnome",
    "COMMIT": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
    "TOOLS": f"/nix/store/{S.lower()}-tool/bin:/opt/sk-learn-examples-for-all/bin",
}


@on_hosts("root", "brokered")
def test_variables(open_session):
    index = {"PIP_INDEX_URL": "https://me:hunter2@index.example.invalid/simple"}
    env = SECRET | PLAIN | index

    def seen(profile):
        entries = open_session(env=env, profile=profile).output("env -0 | base64 -w0")
        pairs = subprocess.check_output(["base64", "-d"], input=entries, text=True).split("\0")
        return {name: value for name, _, value in (p.partition("=") for p in pairs) if name in env}

    assert seen("workspace") == PLAIN | {"PIP_INDEX_URL": "https://index.example.invalid/simple"}
    assert seen("danger-full-access") == env


@on_hosts("root", "brokered")
def test_a_failure_names_the_secret_that_it_may_have_needed(open_session):
    session = open_session(env={"GITHUB_TOKEN": S, "OTHER_TOKEN": S})

    def named(script):
        return [(d["operation"], d["target"], d["grant"]) for d in session.run(script)["denials"]]

    denial = ("env", "GITHUB_TOKEN", {"env": {"pass": ["GITHUB_TOKEN"]}})
    assert named('test -n "$GITHUB_TOKEN"') == [denial]
    assert named("echo 'please run: gh auth login'; exit 4") == [denial]
    assert named("echo gh; exit 4") == named("echo $GITHUB_TOKEN") == []
    session.call("session.grant", grant=denial[2])
    assert session.output("printf $GITHUB_TOKEN") == S


@on_hosts("root")
def test_the_flag_that_passes_one(daemon, workspace):
    def printed(*flags):
        argv = ("run", *flags, "--", "printenv", "A_TOKEN")
        return daemon.cli(*argv, cwd=workspace, env=daemon.env | {"A_TOKEN": S}).stdout

    assert (printed(), printed("--env", "A_TOKEN")) == ("", f"{S}\n")


@pytest.mark.parametrize(
    "line",
    [
        "DB_PASSWORD=hunter2",
        "DBPASS=hunter2",
        "APP_SMTPPWD=hunter2",
        "DB_PASSWORD='$hunter2'",
        "export DB_PASSWORD='hunter2 $x' # the old one",
        'SECRET_KEY="a\\"hunter2\nand more"',
        "# OLD_TOKEN=hunter2",
        f"# ghp{'_'}{S}",
        f"ANYTHING={S}",
        f"JWT_SECRET={{hunter2}}{S}",
        f'DEPLOY="{KEY}"',
        "DATABASE_URL=postgres://app:hunter2@db.example.invalid/app",
        "MAIL_URL=smtp://me@example.invalid:hunter2@mail.example.invalid",
        "DB_PASS=hunter2\nDATABASE_URL=postgres://app:hunter2@localhost/app",
        "DB_CONNECTION_STRING='Server=db.example.invalid;Password=hunter2'",
    ],
)
def test_a_secret_in_a_dotenv_file(line):
    text = f"PORT=3000\n{line}\nLAST=end\n"
    copy = with_stand_ins(text.encode()).decode()
    assert "hunter2" not in copy and S not in copy and len(copy) == len(text)
    assert subprocess.check_output(["sh", "-ec", f"{copy}echo $PORT $LAST"]) == b"3000 end\n"
    for saved, encoding in ((text.replace("\n", "\r\n"), "utf-8-sig"), (text, "utf-16")):
        copy = with_stand_ins(saved.encode(encoding)).decode(encoding)
        assert "hunter2" not in copy and S not in copy and "LAST=end" in copy


def test_the_rest_of_a_dotenv_file_stays():
    text = b"""AUTH_ENABLED=true\nTOKEN_TTL=3600\nJWT_ALGORITHM=HS256\nAPI_KEY=\nKEY_FILE=./a.pem
        AUTH_URL=https://login.example.invalid/\nDB_PASSWORD=${OTHER}\nBUCKET=my-company-assets-2024
        DATABASE_URL=postgres://app:app@localhost/app\nTENANT=123e4567-e89b-12d3-a456-426614174000
        MAIN_CLASS=ApplicationControllerFactory\n# Keep the token: ${ELSEWHERE}\n"""
    assert with_stand_ins(text) == text


@pytest.mark.parametrize(
    ("name", "text", "parse"),
    [
        (".npmrc", "kept=1\n//r.example.invalid/:_authToken=hunter2\n", str),
        (".yarnrc.yml", "kept: 1\nnpmScopes:\n  a:\n    npmAuthToken: hunter2\n", str),
        (".yarnrc", 'kept 1\n"//r.example.invalid/:_authToken" "hunter2"\n', str),
        ("pip.conf", "[kept]\nindex-url = https://a:hunter2@r.example.invalid/\n", "ini"),
        ("pip.conf", "[kept]\nindex-url = https://a@b.invalid:hunter2@r.example.invalid/\n", "ini"),
        ("pip.conf", "[kept]\nproxy = a:hunter2@proxy.example.invalid:3128\n", "ini"),
        ("config.toml", 'kept = 1\n[registry]\ntoken = "hunter2"\n', tomllib.loads),
        (
            "config.json",
            '{"kept":{"password":"hunter2"},"auths":{"a":{"auth":"hunter2"}}}',
            json.loads,
        ),
        ("settings.xml", "<kept><password>\n hunter2\n</password></kept>", ElementTree.fromstring),
        ("NuGet.Config", '<kept key="ClearTextPassword" value="hunter2"/>', ElementTree.fromstring),
        ("gradle.properties", "kept=1\nrepoPassword=a hunter2\n", str),
        ("init.gradle", "kept { credentials { password 'hunter2' } }", str),
        (".gitconfig", f"[kept]\nextraHeader = Authorization: Basic {S}\n", "ini"),
        (".curlrc", "kept\n-u me:hunter2\n--proxy-user me:hunter2\noauth2-bearer hunter2\n", str),
        (".curlrc", 'kept\nuser = "me:hunter2"\n', str),
        ("config", 'kept: 1\nBUNDLE_GEMS__EXAMPLE__INVALID: "me:hunter2"\n', str),
        (".condarc", f"kept:\n  - https://c.example.invalid/t/{S}/main\n", str),
    ],
)
def test_settings_lose_their_secrets(name, text, parse):
    copy = without_secrets(name, text.encode()).decode()
    assert "kept" in copy and "hunter2" not in copy and S not in copy
    configparser.ConfigParser().read_string(copy) if parse == "ini" else parse(copy)


@pytest.mark.parametrize("value", ["pässwörd €", "a\\nb c #d", "0123abcd", S, KEY])
def test_a_stand_in_has_the_same_size(value):
    assert len(stand_in(value).encode()) == len(value.encode())


@pytest.mark.parametrize(
    "piece",
    [
        *('key="', "key=", "key=ab://", "://a:", "a:", "token=true ", "eyJ", "<key>", "key: ${A"),
        *("://a@", "://a:b/", "-a", "proxy=a:", '"token":"'),
    ],
)
def test_a_hostile_file_is_read_to_its_end(piece):
    text = piece * (200_000 // len(piece)) + "\n\"'\"'<\n" + "ghp" + f"_{S}"
    assert S.encode() not in with_stand_ins(text.encode())
