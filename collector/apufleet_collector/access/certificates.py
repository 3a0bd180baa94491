"""The collectors' own certificate authority, and the certificates that a collector serves."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from apufleet import tokens
from apufleet.errors import InvalidInput, quoted

# Trust rests on the pin, so no wrong clock on either side should break it. RFC 5280 has this end.
_ALWAYS = (datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC))
# For browsers, since Apple's refuse a certificate of more than 825 days.
BACKDATED, _LIFE = timedelta(days=30), timedelta(days=790)
_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


class Pair(NamedTuple):
    """A private key and its chain of certificates, both in PEM."""

    key: bytes
    chain: bytes

    def __repr__(self) -> str:
        return "Pair(...)"


def make_authority() -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("apufleet CA")
    certificate = (
        _builder(name, name, key, _ALWAYS, "key_cert_sign")
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
    )
    return Pair(_key_text(key), certificate.public_bytes(Encoding.PEM))


def issue(authority: Pair, names: Iterable[str], now: datetime | None = None) -> Pair:
    """Issue a server's certificate, for about two years from `now` or else for all time.

    Its chain ends with the CA, so that a pin can find the CA.
    """
    valid = (now - BACKDATED, now + _LIFE) if now else _ALWAYS
    signer = serialization.load_pem_private_key(authority.key, None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    issuer = x509.load_pem_x509_certificate(authority.chain).subject
    key, names = ec.generate_private_key(ec.SECP256R1()), list(dict.fromkeys(names))
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = (
        _builder(_name(names[0][:64]), issuer, key, valid, "digital_signature")
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_alternative, names)), critical=False)
        .add_extension(signed_by, critical=False)
        .sign(signer, hashes.SHA256())
    )
    return Pair(_key_text(key), certificate.public_bytes(Encoding.PEM) + authority.chain)


def local_names(listening: Iterable[str]) -> list[str]:
    """Return what browsers and Prometheus may call this machine, without asking a name server."""
    names = ["localhost", "127.0.0.1", "::1", socket.gethostname(), *listening]
    found = []
    for name in names:
        with contextlib.suppress(InvalidInput):
            _alternative(name)
            found.append(name)
    return [name for name in found if name not in ("0.0.0.0", "::")]


def pin(certificate: bytes, *, own: bool) -> str:
    first = x509.load_pem_x509_certificates(certificate)[0]
    return tokens.pin_of(first.public_bytes(Encoding.DER), own=own)


def why_invalid(certificate: bytes, now: datetime) -> str:
    """Say how the first certificate is out of date, if it is."""
    first = x509.load_pem_x509_certificates(certificate)[0]
    start, end = first.not_valid_before_utc, first.not_valid_after_utc
    if start <= now <= end:
        return ""
    return f"it is valid from {start:%F} to {end:%F}, and this machine's clock says {now:%F}"


def load(
    chain_file: Path, key_file: Path, root_file: Path | None, now: datetime
) -> tuple[Pair, str]:
    """Load the operator's certificate. Returns it with the pin of their CA, if they name one."""
    chain = _certificates(chain_file)
    try:
        key = serialization.load_pem_private_key(_read(key_file), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InvalidInput(
            f"{key_file} holds no private key in PEM form without a password"
        ) from None
    form = (Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    if key.public_key().public_bytes(*form) != chain[0].public_key().public_bytes(*form):
        raise InvalidInput(
            f"the key in {key_file} is not that of the first certificate in {chain_file}"
        )
    if (end := chain[0].not_valid_after_utc) < now:
        raise InvalidInput(f"the certificate in {chain_file} expired on {end:%Y-%m-%d}")
    pinned = ""
    if root_file:
        offered = _certificates(root_file)
        chain += [each for each in offered if each not in chain]
        root = chain[0]
        for _ in chain:
            root = next((each for each in chain if _issued(root, each)), root)
        if root not in offered or not _issued(root, root):
            raise InvalidInput(f"{root_file} lacks the root CA of the certificate in {chain_file}")
        pinned = tokens.pin_of(root.public_bytes(Encoding.DER), own=False)
    return Pair(_key_text(key), b"".join(each.public_bytes(Encoding.PEM) for each in chain)), pinned


def _issued(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(path))
    except ValueError:
        raise InvalidInput(f"{path} holds no certificate in PEM form") from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    valid: tuple[datetime, datetime],
    use: str,
) -> x509.CertificateBuilder:
    public = key.public_key()
    return (
        x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number())
        .not_valid_before(valid[0])
        .not_valid_after(valid[1])
        .add_extension(x509.KeyUsage(**{each: each == use for each in _USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative(name: str) -> x509.GeneralName:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(name))
    if not re.fullmatch(r"(\*\.)?[A-Za-z0-9][A-Za-z0-9._-]{0,252}", name):
        raise InvalidInput(f"{quoted(name)} is neither a host name nor an IP address")
    return x509.DNSName(name)


def _key_text(key: PrivateKeyTypes) -> bytes:
    plain = serialization.NoEncryption()
    return key.private_bytes(Encoding.PEM, serialization.PrivateFormat.PKCS8, plain)
