"""The certificate authorities that the host and the user's programs trust."""

import contextlib
import os
import re
import ssl
from collections.abc import Iterable, Mapping

# Each names a file that replaces a program's own roots.
REPLACING = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO"),
    *("CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "npm_config_cafile"),
)
ADDING = ("NODE_EXTRA_CA_CERTS", "DENO_CERT")
# What some of those override: a setting, and the files in the home folder that may have it.
_SETTINGS = {
    "npm_config_cafile": ("cafile", ".npmrc"),
    "PIP_CERT": ("cert", ".config/pip/pip.conf", ".pip/pip.conf"),
    "GIT_SSL_CAINFO": ("sslcainfo", ".gitconfig", ".config/git/config"),
    "CARGO_HTTP_CAINFO": ("cainfo", ".cargo/config.toml"),
}
_SYSTEM_ROOTS = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")
_BUNDLE_BYTES = 16 << 20


def _read(path: str) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(_BUNDLE_BYTES) or b""
    except OSError:
        return b""


def read_bundle(path: str) -> list[bytes]:
    """Only certificates, as commands get a copy and the file may hold a key too."""
    return _PEM.findall(_read(path))


def system_roots() -> list[bytes]:
    paths = (*_SYSTEM_ROOTS, ssl.get_default_verify_paths().openssl_cafile)
    return next(filter(None, map(read_bundle, paths)), [])


def named_bundles(variables: Mapping[str, str]) -> dict[str, str]:
    """The file that the user has chosen, for each of the variables that has one."""
    home, named = variables.get("HOME", ""), {}
    for name, (key, *files) in _SETTINGS.items() if os.path.isabs(home) else ():
        text = os.fsdecode(b"\n".join(_read(f"{home}/{file}") for file in files))
        found = re.search(rf"(?im)^\ufeff?\s*{key}\s*=\s*[\"']?([^\"'\r\n]+)", text)
        if found:
            named[name] = re.sub("^~(?=/)", lambda _: home, found[1].strip())
    return named | {name: variables[name] for name in (*REPLACING, *ADDING) if variables.get(name)}


def verifying_context(bundles: Iterable[str]) -> ssl.SSLContext:
    """A client's, which trusts the host's roots and those in `bundles`."""
    # The default context trusts the daemon's own SSL_CERT_FILE, which may lie in a workspace. Its
    # strict checks, which curl and browsers do not make, also fail many a company's own authority.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(capath=ssl.get_default_verify_paths().openssl_capath)
    for pem in {*system_roots(), *(pem for path in bundles for pem in read_bundle(path))}:
        with contextlib.suppress(ssl.SSLError):
            context.load_verify_locations(cadata=pem.decode())
    context.set_alpn_protocols(["http/1.1"])
    return context
