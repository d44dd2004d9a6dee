"""Both ends prove that they know a group's secret, before anything else is read."""

import hmac
import secrets
import struct
from collections.abc import Callable

from gpumuster_core.errors import AuthError, NotFoundError
from gpumuster_core.wire.frames import Connection

NONCE_BYTES = 16

_MAGIC = b"gpumstr5"  # It changes with the frames, and with the layout of a segment.
_CHALLENGE = struct.Struct("8s16s")  # magic, the server's nonce
_ANSWER = struct.Struct("32s16s32s")  # group id, the client's nonce, the client's proof
_OUTCOME = struct.Struct("c32s")  # outcome, the server's proof
_WELCOME, _UNKNOWN, _REFUSED = b"+", b"?", b"-"


def new_nonce() -> bytes:
    return secrets.token_bytes(NONCE_BYTES)


def introduce(connection: Connection, group: str, secret: str) -> bytes:
    """The client's side. Returns the server's nonce, which is the id of the session."""
    magic, theirs = _CHALLENGE.unpack(connection.read(_CHALLENGE.size))
    if magic != _MAGIC:
        raise ConnectionRefusedError("what answers there is not this version of gpumuster")
    ours = new_nonce()
    connection.write(_ANSWER.pack(group.encode(), ours, _proof(secret, b"client", theirs + ours)))
    outcome, proof = _OUTCOME.unpack(connection.read(_OUTCOME.size))
    if outcome == _UNKNOWN:
        raise NotFoundError(f"The group {group} has been released, and its tensors and objects with it.")
    if outcome != _WELCOME:
        raise AuthError(f"The secret of group {group} was refused. Get a new handle from the group.")
    if not hmac.compare_digest(proof, _proof(secret, b"server", theirs + ours)):
        raise AuthError(f"The server could not prove that it belongs to group {group}.")
    return bytes(theirs)


def challenge(connection: Connection, secret_of: Callable[[str], str | None], ours: bytes) -> str | None:
    """The server's side, with a new nonce. Returns the id of the group that the client belongs to, or None."""
    connection.write(_CHALLENGE.pack(_MAGIC, ours))
    padded, theirs, proof = _ANSWER.unpack(connection.read(_ANSWER.size))
    group: str = padded.rstrip(b"\0").decode(errors="replace")
    secret = secret_of(group)
    if secret is None or not hmac.compare_digest(proof, _proof(secret, b"client", ours + theirs)):
        connection.write(_OUTCOME.pack(_UNKNOWN if secret is None else _REFUSED, b""))
        return None
    connection.write(_OUTCOME.pack(_WELCOME, _proof(secret, b"server", ours + theirs)))
    return group


def relay_pass(secret: str) -> str:
    """What opens the service's relay to one group, for handles, which never hold the token."""
    return _proof(secret, b"relay", b"").hex()


def group_token(group: str, secret: str) -> str:
    """With which a named user's ranks act as that user, for as long as their group lasts."""
    return f"{group}.{_proof(secret, b'token', b'').hex()}"


def _proof(secret: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + nonces, "sha256")
