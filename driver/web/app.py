"""Puts the FastAPI app together."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ...core.errors import FleettuneError, InputError
from .bench_routes import bench_routes
from .bench_service import BenchService
from .errors import ApiError
from .guard import Guard


def create_app(bench: BenchService, token: str | None = None) -> FastAPI:
    # FastAPI's own documentation pages load scripts from a CDN, which would run with the user's credentials.
    app = FastAPI(title="fleettune", version=version("fleettune"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, token=token)
    app.include_router(bench_routes(bench))
    for kind in (ApiError, FleettuneError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _typed_error)
    return app


def _typed_error(request: Request, error: Exception) -> JSONResponse:
    match error:
        case ApiError():
            return error.response()
        case RequestValidationError():
            problems = [
                f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}" for each in error.errors()[:10]
            ]
            return ApiError("BAD_INPUT", "; ".join(problems)).response()
        case HTTPException(status_code=status):
            typed = ApiError(
                "NOT_FOUND" if status == 404 else "BAD_INPUT", error.detail, dict(error.headers or {})
            )
            return typed.response(status)
    return ApiError("BAD_INPUT" if isinstance(error, InputError) else "FAILED", str(error)).response()
