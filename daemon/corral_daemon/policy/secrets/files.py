"""The text of a `.env` file or a tool's settings, with no secret in it.

There are too many formats to parse, and each tool has its own dialect. But all of them put a name
before a value. So the text is searched for that, and for the shapes of secrets, comments included.
Only the secrets' own characters change, and whatever parsed before still does.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator

from corral_daemon.policy.secrets.names import Hint, hint_of
from corral_daemon.policy.secrets.values import (
    URL_USER,
    Span,
    is_harmless,
    looks_random,
    shaped_secrets,
    stand_in,
    url_secret,
)

# As in `a=`, `"a": `, `<a>`, `key="a" value=`, `a <- `, and Gradle's `a '`.
_NAME = re.compile(
    r"""(?<![\w.-])(?!key="[^"]{0,128}+"\s+value=)(?P<name>[\w.-]{1,128}+)"""
    r"""(?:"\s+value=|["']?[ \t]*(?:=|:(?!//)|<-)|(?P<tag>>)|"?(?=[ (]["']))[ (\t]*"""
)
_QUOTED = re.compile(
    r'''"""(.*?)"""|\'\'\'(.*?)\'\'\'|"((?:[^"\\]|\\.)*+)"|'([^']*+)'|`([^`]*+)`''', re.DOTALL
)
_IN_A_TAG = re.compile(r"\s*(?:<!\[CDATA\[(.*?)(?:\]\]>|\Z)|([^<]*+))", re.DOTALL)
# To the end of the line, or on to the next after a backslash. YAML's `|` takes an indented block.
_BARE = re.compile(r"[|>][+-]?\r?\n(([ \t]+)[^\n]*+(?:\n\2[^\n]*+)*+)|((?:\\\r?\n|[^\r\n])*+)")
_WORD = re.compile(r"""([^\s;&,"'<>)}]*+)""")
_LINE_START = re.compile(r"""\ufeff?[\s#;"']*(?:export\s+|//\S*:|- )?""")
_LONGEST_LINE_START = 300
_ONE_WORD = re.compile(r"""["']?([\w+-][\w+/-]*+(?::[\w+/-]++)?=*+)["']?,?[ \t]*(?:[#\r\n<]|\Z)""")
_USER_AND_PASSWORD = re.compile(r"""["']?[\w.@-]++:([^\s"'/]++)""")
_HOLDS_USER_AND_PASSWORD = re.compile(r"(?i)-*(u|user|proxy-user)|BUNDLE_\w+__\w+")
# In a file of options, such as curl's, a space is enough between a name and its value.
_OPTION = re.compile(
    r"""(?m)^[ \t#]*+(?:(?:-[uU]|(?:--)?(?:proxy-)?user[ \t])[ \t]*+[^\s:"']*+:"""
    r"""|(?:--)?(?:oauth2-bearer|(?:proxy-)?(?:pass|tlspassword))[ \t]++(?![=:"']))(\S++)"""
)
_HAS_OWN_SYNTAX = re.compile(r"(?i)[a-z][\w+:.-]{1,30}://|[\w ]{2,30}=[^;=]+;[\w ]+=")
_PUBLIC = re.compile(r"(?i)public(?!.*(secret|password|private))|publishable")
_IDENTIFYING_LENGTH = 12
# These send a token with every request, and a registry refuses a wrong one even for what is public.
_SENDS_ITS_TOKEN = re.compile(r"\.?(npmrc|yarnrc(\.yml)?|bunfig\.toml|rc|gitconfig)")


def with_stand_ins(data: bytes) -> bytes:
    """For a `.env` file. Programs that load it still start."""
    return _as_text(data, _with_stand_ins)


def secret_values(data: bytes) -> list[str]:
    """Those that `with_stand_ins` replaces."""
    values: list[str] = []

    def collect(text: str) -> str:
        values.extend(
            text[start:end] for start, end in (*_named_secrets(text), *shaped_secrets(text))
        )
        return ""

    _as_text(data, collect)
    return values


def without_secrets(file_name: str, data: bytes) -> bytes:
    """For a tool's settings. The tool goes on as nobody in particular, where it can."""

    def rewrite(text: str) -> str:
        users = (url for url in URL_USER.finditer(text) if url_secret(url))
        text = _replaced(text, ((url.start(), url.start("host")) for url in users), lambda _: "")
        if _SENDS_ITS_TOKEN.fullmatch(file_name):
            lines = (_lines_around(text, span) for span in _named_secrets(text))
            text = _replaced(text, filter(None, lines), lambda _: "")
        if file_name.endswith("curlrc"):
            text = _replaced(text, (option.span(1) for option in _OPTION.finditer(text)), stand_in)
        return _with_stand_ins(text)

    return _as_text(data, rewrite)


def _as_text(data: bytes, rewrite: Callable[[str], str]) -> bytes:
    encoding, errors = "utf-8", "surrogateescape"
    if data.startswith(codecs.BOM_UTF16_LE) and len(data) % 2 == 0:  # As PowerShell saves it.
        encoding, errors = "utf-16-le", "surrogatepass"
    return rewrite(data.decode(encoding, errors)).encode(encoding, errors)


def _with_stand_ins(text: str) -> str:
    spans = [*_named_secrets(text), *shaped_secrets(text)]
    # A secret may turn up again where nothing marks it, as in a URL to this machine.
    values = {text[start:end] for start, end in spans}
    spans += (url.span(2) for url in URL_USER.finditer(text) if url["password"] in values)
    values = {value for value in values if len(value) >= _IDENTIFYING_LENGTH}
    spans += (word.span() for word in re.finditer(r"[\w+.-]+", text) if word[0] in values)
    return _replaced(text, spans, stand_in)


def _replaced(text: str, spans: Iterable[Span], replace: Callable[[str], str]) -> str:
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done:
            start = max(start, done)
            parts += (text[done:start], replace(text[start:end]))
            done = end
    return "".join([*parts, text[done:]])


def _lines_around(text: str, span: Span) -> Span | None:
    """None if they hold a table, which the tool would miss."""
    start, end = text.rfind("\n", 0, span[0]) + 1, text.find("\n", span[1]) + 1 or len(text)
    return None if "{" in text[start : span[0]] else (start, end)


def _named_secrets(text: str) -> Iterator[Span]:
    position = 0
    while label := _NAME.search(text, position):
        span = _secret_after(label)
        if span and span[0] < span[1]:
            yield span
        position = max(label.end(), span[1] if span else 0)


def _secret_after(label: re.Match[str]) -> Span | None:
    """An empty one says how far the text has been judged."""
    text, name = label.string, label["name"]
    if _HOLDS_USER_AND_PASSWORD.fullmatch(name):
        pair = _USER_AND_PASSWORD.match(text, label.end())
        if pair:
            return pair.span(1)
    hint = hint_of(name)
    if hint is Hint.IDENTIFIER or _PUBLIC.search(name):
        return None
    if hint is not Hint.SECRET:
        word = _ONE_WORD.match(text, label.end())
        return word.span(1) if word and looks_random(word[1]) else None

    is_closing_tag = text[label.start() - 2 : label.start()] == "</"
    is_table = text.startswith(("[", "{"), label.end()) and not label["tag"]
    if is_closing_tag or (is_table and label[0].removeprefix(name) != "="):
        return None
    start, end = _value_after(label)
    value = text[start:end].rstrip()
    # In a URL or a connection string, only the parts that have a secret's shape are one.
    has_parts = _HAS_OWN_SYNTAX.match(value) and not re.search("(?i)password|secret|token", name)
    # In single quotes, `$word` names no variable.
    is_literal = text[start - 1] == "'" and re.match(r"\$\w*[a-z]", value)
    if has_parts or (is_harmless(value.partition(" #")[0].rstrip(" ,")) and not is_literal):
        return end, end
    return start, start + len(value)


def _value_after(label: re.Match[str]) -> Span:
    text, at = label.string, label.end()
    before = text[max(label.start() - _LONGEST_LINE_START, 0) : label.start()].rpartition("\n")[2]
    unquoted = _BARE if _LINE_START.fullmatch(before) else _WORD
    found = _IN_A_TAG.match(text, at) if label["tag"] else _QUOTED.match(text, at)
    found = found or unquoted.match(text, at + text.startswith(("'", '"'), at))
    assert found
    return found.span(found.lastindex or 0)
