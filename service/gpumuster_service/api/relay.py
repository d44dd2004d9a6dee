"""Carries a connection to a node server or a rank, for clients that can reach only the service."""

import asyncio
import hmac
from contextlib import closing, suppress
from typing import Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from gpumuster_core import limits
from gpumuster_core.errors import AuthError, Error, UnavailableError
from gpumuster_core.link.membership import Peer
from gpumuster_core.wire.frames import tune
from gpumuster_core.wire.handshake import relay_pass
from gpumuster_core.wire.relay import MESSAGE_BYTES
from gpumuster_service.api.common import TheCluster
from gpumuster_service.api.guard import bearer
from gpumuster_service.api.problems import problem_response

router = APIRouter()


@router.websocket("/groups/{group}/relay/{kind}/{number}")
async def relay(
    client: WebSocket, cluster: TheCluster, group: str, kind: Literal["nodes", "ranks"], number: int
) -> None:
    """The bytes are passed on unread. The two ends still prove the group's secret to each other."""
    try:
        ranks = cluster.groups[group].ranks if group in cluster.groups else None
        if not ranks or not hmac.compare_digest(bearer(client.headers), relay_pass(ranks.link.access.secret).encode()):
            raise AuthError("The pass is wrong, or its group has been released.")
        if not 0 <= number < len(ranks.link.nodes if kind == "nodes" else ranks.places):
            raise UnavailableError(f"The group has no {kind}/{number}.")
        endpoint = await cluster.groups[group].tensor_threads.run(ranks.link.endpoint, Peer(kind, number))
        async with asyncio.timeout(limits.CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(endpoint.address, endpoint.port, limit=MESSAGE_BYTES)
    except (Error, OSError) as error:
        refusal = error if isinstance(error, Error) else UnavailableError(f"Cannot reach {kind}/{number}: {error}.")
        await client.send_denial_response(problem_response(refusal))
        return

    async def inwards() -> None:
        with closing(writer), suppress(OSError, KeyError):
            async for data in client.iter_bytes():
                writer.write(data)
                await writer.drain()

    with closing(writer), suppress(OSError, RuntimeError, WebSocketDisconnect):
        tune(writer.get_extra_info("socket"), limits.CUT_OFF_SECONDS if kind == "nodes" else limits.SILENCE_SECONDS)
        await client.accept()
        pump = asyncio.create_task(inwards())
        try:
            while data := await reader.read(MESSAGE_BYTES):
                await client.send_bytes(data)
            await client.close()
        finally:
            pump.cancel()
