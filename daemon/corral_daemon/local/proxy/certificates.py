"""The certificates with which the proxy ends TLS, and the files that make programs trust them.

The authority's key is made in this daemon's memory and never leaves it. Only sandboxed commands
whose profile has credentials are told to trust it.
"""

import contextlib
import datetime
import functools
import os
import ssl
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID

from corral_daemon.local.proxy.roots import (
    ADDING,
    REPLACING,
    named_bundles,
    read_bundle,
    system_roots,
)
from corral_daemon.policy.hosts import is_literal
from corral_native import descriptors

_AUTHORITY = x509.Name.from_rfc4514_string("CN=Corral's proxy")
_YEAR = datetime.timedelta(days=365)


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, years: int
) -> x509.CertificateBuilder:
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    public = key.public_key()
    return x509.CertificateBuilder(
        _AUTHORITY, subject, public, x509.random_serial_number(), start, start + years * _YEAR
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        others = (
            *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
            *("key_agreement", "crl_sign", "encipher_only", "decipher_only"),
        )
        usage = x509.KeyUsage(key_cert_sign=True, **dict.fromkeys(others, False))
        self.pem = (
            _draft(_AUTHORITY, self._key, years=10)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(self._key, hashes.SHA256())
            .public_bytes(Encoding.PEM)
        )

    def context_for(self, names: tuple[str, ...]) -> ssl.SSLContext:
        """A server's, which refuses a client that asks for any other name."""
        key = ec.generate_private_key(ec.SECP256R1())
        subjects = [
            x509.IPAddress(ip_address(n)) if is_literal(n) and n != "localhost" else x509.DNSName(n)
            for n in names
        ]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _draft(x509.Name.from_rfc4514_string("O=Corral"), key, years=1)
            .add_extension(x509.SubjectAlternativeName(subjects), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        unlocked = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # The ssl module takes a key only by a file's name.
        with open(descriptors.memfd_create("corral-key"), "wb", buffering=0) as file:
            file.write(key.private_bytes(Encoding.PEM, *unlocked))
            file.write(certificate.public_bytes(Encoding.PEM))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")

        def check_name(_: object, name: str | None, __: object) -> int | None:
            agrees = name is None or name.lower().removesuffix(".") in names
            return None if agrees else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME

        context.sni_callback = check_name
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        return context


authority = functools.cache(Authority)


def _save(folder: str, suffix: str, contents: bytes) -> str:
    with tempfile.NamedTemporaryFile(prefix="roots-", suffix=suffix, dir=folder, delete=False) as f:
        f.write(contents)
    return f.name


def _java_store(pems: Iterable[bytes]) -> bytes:
    entries = []
    for number, pem in enumerate(pems):
        # Some old roots break rules that the library has come to enforce.
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            certificate = x509.load_pem_x509_certificate(pem)
            entries.append(pkcs12.PKCS12Certificate(certificate, b"%d" % number))
    return pkcs12.serialize_java_truststore(entries, serialization.NoEncryption())


def write_bundles(variables: Mapping[str, str], workspace: str, folder: str) -> dict[str, str]:
    """Variables that add the authority to whatever each program trusts already."""

    chosen = named_bundles(variables)

    def named(name: str) -> list[bytes]:
        return read_bundle(os.path.join(workspace, chosen[name])) if name in chosen else []

    ours = authority().pem
    usual = named("SSL_CERT_FILE") or system_roots()
    roots = {name: named(name) or usual for name in REPLACING}
    roots |= {name: named(name) for name in ADDING}
    bundles = {name: b"\n".join([*pems, ours]) for name, pems in roots.items()}
    paths = {bundle: _save(folder, ".pem", bundle) for bundle in set(bundles.values())}
    added = {name: paths[bundle] for name, bundle in bundles.items()}
    # An option that the user has set comes later, and so wins.
    store = _save(folder, ".p12", _java_store([*usual, ours]))
    java = f"-Djavax.net.ssl.trustStore={store} {variables.get('JAVA_TOOL_OPTIONS', '')}"
    return added | {"JAVA_TOOL_OPTIONS": java.strip()}
