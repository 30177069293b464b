"""What the name of a variable or a setting says about its value.

Whole words count, so that `API_KEY` is a secret and `TOKENIZERS_PARALLELISM` is not.
"""

import functools
import re
from enum import Enum, auto

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SECRET = _set("""
    KEY KEYS PASS PW PSW PAT AUTH AUTHORIZATION BEARER CREDENTIAL CREDENTIALS CREDS JWT MNEMONIC
""")
# These also count at the end of a word, as in PGPASSWORD.
_SECRET_ENDINGS = (
    *("TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWORDS", "PASSWD", "PASSPHRASE"),
    *("APIKEY", "ACCESSKEY", "SECRETKEY", "PRIVATEKEY", "SSHPASS"),
)
_SECRET_NAME = re.compile(
    r"(?i).+_PWD|OP_SESSION(_.*)?|BW_SESSION|.*(CONN(ECTION)?_?STR(INGS?)?(?![a-z])|SEED_PHRASE).*"
    r"|(.*_)?(DB|PG|(MY)?SQL|REDIS|SMTP|MAIL|FTP|LDAP|ROOT|ADMIN|USER|STORE|KEY)(PASS|PWD?)"
)
_NOT_SECRET = re.compile(r"GIT_CONFIG_KEY_\d+")
_DOUBTFUL = _set("""
    SESSION COOKIE COOKIES SALT PEPPER SEED SID SIGNATURE SIGNING LICENSE WEBHOOK HOOK DSN ACCESS
    PRIVATE HEADER HEADERS OAUTH OTP TOTP SAS API
""")
# As the last word, these name something about a secret, and not the secret itself.
_ABOUT = _set("""
    ALG ALGO ALGORITHM AUDIENCE BACKEND BITS CMD COMMAND DAYS DIR DOMAIN DRIVER ENABLED ENDPOINT
    EXPIRATION EXPIRE EXPIRES EXPIRY FILE HELPER HOST HOURS IN ISSUER LENGTH LIFETIME METHOD MINUTES
    MODE MS NAME PATH PORT PREFIX PROVIDER REALM REGION ROUNDS SCHEME SCOPE SECONDS SIZE SOCK
    STRATEGY TIMEOUT TTL TYPE URI URL USER USERNAME VERSION
""")
_IDENTIFIER = _set("ID UUID GUID SHA HASH COMMIT REV DIGEST CHECKSUM FINGERPRINT SIGNINGKEY")


class Hint(Enum):
    SECRET = auto()
    ABOUT_A_SECRET = auto()  # Such as TOKEN_TTL or SSH_AUTH_SOCK.
    DOUBTFUL = auto()  # A secret if its value looks random.
    IDENTIFIER = auto()  # Its value looks random, and is no secret.
    NONE = auto()


def words_of(name: str) -> list[str]:
    return [word.upper() for word in _WORD.findall(name)]


@functools.lru_cache(maxsize=1024)
def hint_of(name: str) -> Hint:
    words = words_of(name)
    if not words or _NOT_SECRET.fullmatch(name):
        return Hint.NONE
    has_word = any(word in _SECRET or word.endswith(_SECRET_ENDINGS) for word in words)
    if has_word or _SECRET_NAME.fullmatch(name):
        return Hint.ABOUT_A_SECRET if words[-1] in _ABOUT else Hint.SECRET
    if words[-1] in _IDENTIFIER:
        return Hint.IDENTIFIER
    return Hint.NONE if _DOUBTFUL.isdisjoint(words) else Hint.DOUBTFUL
