"""Finds secrets by their shape, and makes stand-ins of the same shape.

A command may have written the text, so each pattern is bounded, and takes time in step with it.
"""

import base64
import functools
import hashlib
import os
import re
import string
from collections.abc import Iterator, Mapping

from corral_daemon.policy.secrets.names import Hint, hint_of

Span = tuple[int, int]

_PREFIXES = "|".join(
    (
        *("gh[pousr]_", "github_pat_", "gl(?:pat|rt|dt|ptt|cbt)-", "xox[abeprs]-", "xapp-"),
        *("sk-(?:ant-[a-z]+[0-9]*-|proj-|svcacct-|or-v1-)?", "[sr]k_(?:live|test)_", "whsec_"),
        *("npm_", "pypi-", "rubygems_", "hf_", "gsk_", "xai-", "pplx-", "r8_", "dckr_pat_"),
        *("do[opr]_v1_", "dapi", "shp(?:at|ss|ca)_", "lin_api_", "ntn_", "sbp_", "sntry[su]_"),
        *("glsa_", "glc_", "tskey-", "ATATT", "AIza", "GOCSPX-", "AGE-SECRET-KEY-1", "ops_"),
        *(r"ya29\.", r"SG\.", r"hv[sb]\.", r"dp\.(?:st|pt)\."),
    )
)
_TOKEN = re.compile(
    rf"(?<![\w.-])(?:(?:{_PREFIXES})(?P<random>[\w.-]{{20,}}+)|A[KS]IA[A-Z0-9]{{16}}\b"
    r"|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]++|\d{8,10}:AA[\w-]{33}(?![\w-]))",
    re.ASCII,
)
# Programs check these, and they are the same in every secret of the kind.
_KEPT = re.compile(rf"(?:{_PREFIXES}|A[KS]IA|eyJ[\w-]*+\.|Bearer |Basic )(?=.{{16}})", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(.*?)(?:-----END |\Z)", re.DOTALL
)
_ENCODED_PEM = re.compile(r"(?<![\w+/])LS0tLS1CRUdJTi[A-Za-z0-9+/]{34,}+")  # "-----BEGIN "
# People escape no `@` in a user's name or a password, so the last one ends them. Nor a `/` in a
# password, which then differs from a port and a path only in how it begins.
URL_USER = re.compile(
    r"""(?<=://)(?P<user>[^\s/:"'<>]{0,512})(?::(?P<password>[^\s/"'<>]{1,4096}"""
    r"""|(?!\d*+/)[\w+]{1,128}+/[\w+/=]{0,128}+(?<!/)(?=@[\w-]{1,63}+\.[a-zA-Z])))?@"""
    r"""(?P<host>\[[0-9a-fA-F:]{2,45}\]|[\w.-]{0,253})"""
)
_AFTER_A_LABEL = re.compile(
    r"(?i)(?:authorization\W{1,4}(?:(?:bearer|basic|token)(?: |%20))?|\bbearer )([\w.+/=~-]{8,}+)"
    r"|(?:(?<=[;?& ,'\"])|^)(?:password|pwd|accountkey|sharedaccesskey|sig|(?:x-)?api[_-]?key|"
    r"(?:access_|auth_|private_|client_)?(?:token|secret))=([^\s;&'\",$][^\s;&'\",]*+)"
    r"|(?<![\w.-])[\w.-]{1,64}+:([^\s@:]{1,256}+)@tcp\((?!localhost|127\.)"
    r"""|proxy["' \t=:]{1,6}+[\w.%\\-]{1,64}+:([^\s/"']{1,256})@\w"""
    r"|jdbc:oracle:\w{1,8}:\w{1,64}+/([^\s@]{1,256}+)@(?!/*localhost|/*127\.)"
    # In a program's options, and in JSON. The password of Java's list of roots guards nothing.
    r"|(?<![\w-])-(?![\w.-]{0,64}truststore)[\w.-]{0,64}?(?:password|token|secret|api-?key)="
    r"""([^\s;&'",$][^\s;&'",]*+)"""
    r"""|"(?:password|api_?key|(?:access_?|auth_?|client_?)?(?:token|secret))": ?"([^"\\]++)"""
    r"|[?&]key=(?=[\w-]{20})([\w-]++)"
    r"|/(?:services|webhooks|webhookb2|t)/([\w/@-]{24,}+)"
)
_LOCAL_HOST = re.compile(r"(?i)([\w.-]+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1?\]|")
_RUN = re.compile(r"[A-Za-z0-9]{16,}")
# Of a value whose name says that it is a secret.
_HARMLESS = re.compile(
    r"(?i)true|false|yes|no|on|off|null|none|[01]?|\$\{?[A-Z_][\w.]*\}?|[~^<>=]+ ?\d[\w.*]*"
)
_ESCAPE_OR_CHARACTER = re.compile(r"\\[nrt\r\n]|\s#|-----[A-Z0-9 ]+-----|.", re.DOTALL)
_STRUCTURE = frozenset("-_.=/+:" + string.whitespace)
_KEY = os.urandom(32)


def looks_random(text: str) -> bool:
    """Whether it holds a long run of letters and digits that is no word."""
    for run in _RUN.findall(text):
        kinds = "".join("9" if c.isdigit() else "A" if c.isupper() else "a" for c in run)
        changes = sum(map(str.__ne__, kinds, kinds[1:]))
        if changes * (5 if "9" in kinds else 2.5) >= len(run):
            return True
    return False


def is_harmless(value: str) -> bool:
    """A switch, a version, or the name of a variable that has the real value."""
    return bool(_HARMLESS.fullmatch(value)) and not (value[:1] == "$" and looks_random(value))


def url_secret(url: re.Match[str]) -> Span | None:
    """For a match of `URL_USER`. A password for this machine is of no use elsewhere."""
    if _LOCAL_HOST.fullmatch(url["host"]):
        return None
    if looks_random(url["user"]):
        return url.start("user"), url.end("password" if url["password"] else "user")
    is_given = url["password"] and not is_harmless(url["password"])
    return url.span("password") if is_given else None


def shaped_secrets(text: str) -> Iterator[Span]:
    """Those that need no name to be known. They may overlap."""
    for token in _TOKEN.finditer(text):
        if token["random"] is None or _RUN.search(token[0]) or len(token[0]) >= 40:
            yield token.span()
    for key in _PRIVATE_KEY.finditer(text):
        yield key.span(1)
    for encoded in _ENCODED_PEM.finditer(text):
        if b"PRIVATE" in base64.b64decode(encoded[0][:48]):
            yield encoded.span()
    yield from filter(None, map(url_secret, URL_USER.finditer(text)))
    for labelled in _AFTER_A_LABEL.finditer(text):
        group = labelled.lastindex or 0
        is_path = labelled[0].startswith("/")
        if looks_random(labelled[group]) if is_path else not is_harmless(labelled[group]):
            yield labelled.span(group)


@functools.lru_cache(maxsize=1024)  # Each session brings much the same variables.
def is_secret(name: str, value: str) -> bool:
    """Whether commands go without this variable."""
    hint = hint_of(name)
    if hint in (Hint.SECRET, Hint.ABOUT_A_SECRET):
        return True
    is_doubtful = hint is Hint.DOUBTFUL and not value.startswith(("/", "unix:", "local/"))
    return (is_doubtful and looks_random(value)) or any(shaped_secrets(value))


def secrets_in(variables: Mapping[str, str]) -> dict[str, str]:
    """The secret values, and the secret parts of values, each with its variable's name."""
    found: dict[str, str] = {}
    for name, value in variables.items():
        if is_secret(name, value):
            parts = [value[start:end] for start, end in shaped_secrets(value)]
            if hint_of(name) is not Hint.ABOUT_A_SECRET and not is_harmless(value):
                parts.append(value)
            found |= dict.fromkeys(map(str.strip, parts), name)
    return found


def stand_in(value: str) -> str:
    """As many bytes, with the same separators and alphabet. It is the same for a daemon's life."""
    prefix = _KEPT.match(value)
    start = prefix.end() if prefix else 0
    rest = value[start:]
    classes = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
    alphabet = "".join(each for each in classes if not set(each).isdisjoint(rest)) or "x"
    if set(filter(str.isalnum, rest)) <= set(string.hexdigits):
        alphabet = "".join(c for c in alphabet if c in string.hexdigits) or "x"
    data = value.encode(errors="surrogateescape")
    noise = iter(hashlib.shake_128(_KEY + data).digest(len(data)))

    def replaced(found: re.Match[str]) -> str:
        text = found[0]
        if len(text) > 1 or text in _STRUCTURE:
            return text
        size = len(text.encode(errors="surrogateescape"))
        return "".join(alphabet[next(noise) % len(alphabet)] for _ in range(size))

    return value[:start] + _ESCAPE_OR_CHARACTER.sub(replaced, rest)
