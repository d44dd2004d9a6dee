"""The route for collectives."""

import numpy as np
from fastapi import APIRouter, Request, Response

from gpumuster_core import codec
from gpumuster_core.errors import InvalidError
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.collectives import ONE_RESULT
from gpumuster_core.serialization.arrays import Array, Spec, dtype_name, raw
from gpumuster_core.serialization.json_values import array_from_json, array_to_json
from gpumuster_core.wire.frames import Frame
from gpumuster_service.api import common
from gpumuster_service.api.common import TheCluster, TheGroup, json_response
from gpumuster_service.api.schemas import CollectiveReply, CollectiveRequest
from gpumuster_service.groups import work

router = APIRouter(tags=["collectives"])


@router.post(
    "/groups/{group}/collectives",
    response_model=CollectiveReply,
    openapi_extra=common.documented_body(CollectiveRequest),
)
async def start_collective(request: Request, cluster: TheCluster, group: TheGroup) -> Response:
    """Run a collective over one input for each rank, or over the shards of a tensor, and wait for it."""
    frame = await common.read_frame(request)
    body = (
        CollectiveRequest.model_validate(frame.json())
        if frame
        else common.parse(CollectiveRequest, await request.body())
    )
    inputs: list[Array] | str
    if isinstance(body.inputs, str):
        inputs = body.inputs
    elif frame:
        if len(body.inputs) != len(frame.buffers):
            raise InvalidError("The frame needs one buffer for each input.")
        inputs = list(map(Spec.view, codec.decode(list[Spec], body.inputs), frame.buffers))
    else:
        inputs = await group.tensor_threads.run(_from_json, body)
    with cluster.attending(group):
        outputs = await work.run_collective(
            cluster, group, body.collective, inputs, body.op, body.root, body.into, body.timeout
        )
    if common.wants_frame(request):
        if isinstance(outputs, Table):
            return common.frame_response(Frame.of_json(outputs.entry))
        return common.frame_response(Frame.of_json(list(map(Spec.of, outputs)), list(map(raw, outputs))))
    if isinstance(outputs, Table):
        return json_response({"tensor": outputs.info})
    results = await group.tensor_threads.run(lambda: list(map(array_to_json, outputs)))
    return json_response(
        {"result": results[0]} if body.collective in ONE_RESULT else {"results": results} if results else {}
    )


def _from_json(body: CollectiveRequest) -> list[Array]:
    def read(dtype: str | None) -> list[Array]:
        return [array_from_json(given, dtype, f"The input of rank {rank}") for rank, given in enumerate(body.inputs)]

    arrays = read(body.dtype)
    # JSON does not tell 1 from 1.0, and an empty list has no type. So inputs that name none take a common one.
    found = {array.dtype for array in arrays if array.size}
    if body.dtype is None and found and len({array.dtype for array in arrays}) > 1:
        common_types = [dtype for dtype in map(np.dtype, ("float32", "int64")) if dtype in found]
        return read(dtype_name([*common_types, *sorted(found, key=str)][0]))
    return arrays
