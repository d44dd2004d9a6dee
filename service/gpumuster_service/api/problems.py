"""Every error leaves the service as RFC 9457 problem details."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from gpumuster_core.errors import AuthError, Error, InvalidError, NotFoundError

MEDIA_TYPE = "application/problem+json"


class ProblemDetails(BaseModel):
    """`type` ends in the name of the SDK's exception. `detail` says what went wrong, and what to do."""

    type: str
    title: str
    status: int
    detail: str


def problem_response(error: Error, status: int | None = None, headers: Mapping[str, str] | None = None) -> Response:
    problem = error.to_problem() | {"status": status or error.status}
    headers = {"WWW-Authenticate": "Bearer"} if error.status == AuthError.status else headers
    return Response(json.dumps(problem), problem["status"], headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        match error:
            case Error():
                return problem_response(error)
            case RequestValidationError() | ValidationError():
                return problem_response(InvalidError(_describe(error.errors())))
            case HTTPException(status_code=404):
                return problem_response(NotFoundError("There is no such route. /openapi.json lists them."))
            case HTTPException():
                return problem_response(InvalidError(f"{error.detail}."), error.status_code, error.headers)
        failure = Error(f"The service failed with {type(error).__name__}. Its log says more.")
        return problem_response(failure, headers={"Connection": "close"})

    for kind in (Error, RequestValidationError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


def _describe(faults: Sequence[Any]) -> str:
    sentences = []
    for fault in faults[:5]:
        if fault["type"] == "json_invalid":
            return f"The body is not valid JSON: {fault['ctx']['error']}."
        field = ".".join(str(part) for part in fault["loc"] if part not in ("body", "query", "header")) or "The body"
        reason = "There is no such field" if fault["type"] == "extra_forbidden" else fault["msg"]
        sentences.append(f"{field:.100}: {reason.removeprefix('Value error, ')}.")
    return " ".join(sentences)
