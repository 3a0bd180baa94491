"""An operator's own CA, with a certificate from it, as files."""

from datetime import UTC, datetime

from apufleet_collector.access import certificates


def write(directory, name):
    """By the option's name less --tls-. As is usual, the certificate's file lacks the root."""
    now = datetime.now(UTC)
    authority = certificates.make_authority()
    pair = certificates.issue(authority, [name], now)
    contents = {"cert": pair.chain.removesuffix(authority.chain), "key": pair.key}
    files = {}
    for option, content in {**contents, "ca": authority.chain}.items():
        files[option] = directory / f"{option}.pem"
        files[option].write_bytes(content)
    return files
