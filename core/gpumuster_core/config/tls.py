"""Which certificates a client trusts, and whether a server's own can be used."""

import os
import ssl
from pathlib import Path

from gpumuster_core.config.state_dir import find_home
from gpumuster_core.errors import FileError

CERTIFICATE = "certificate"
"""The file in a server's state folder that holds the path of its certificate."""


def client_context(url: str) -> ssl.SSLContext | None:
    """Trusts GPUMUSTER_CA_FILE, or the very certificate of this user's server here, or else what the system does."""
    if not url.startswith("https:"):
        return None
    chosen = os.environ.get("GPUMUSTER_CA_FILE")
    home = None if chosen else find_home(url)
    pinned = home.read(CERTIFICATE) if home else None
    try:
        context = ssl.create_default_context(cafile=chosen or pinned)
    except OSError as error:
        raise FileError(f"Cannot read certificates from {chosen or pinned}: {error}. It must be a PEM file.") from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = not pinned
    return context


def check_own(certificate: Path, key: Path | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise FileError(
            f"Cannot use the certificate {certificate} with the key in {key or certificate}: {error}. "
            "Both must be PEM files that belong together, and the key must have no password."
        ) from None
