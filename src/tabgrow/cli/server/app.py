"""Routing and authorization. Nothing here logs or stores the values of a request."""

import hmac
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from tabgrow.cli.server.bodies import BodyReader, JsonResponse
from tabgrow.cli.server.endpoints import ModelEndpoint
from tabgrow.cli.server.errors import RequestError, log_exception_type
from tabgrow.cli.server.openapi import build_openapi_document
from tabgrow.cli.server.records import RecordParser, encode_json
from tabgrow.estimators.compact import CompactModel
from tabgrow.io.predictions import (
    DecisionThreshold,
    compute_explanation_columns,
    compute_prediction_columns,
)
from tabgrow.utils.diagnostics import suppress_warnings

ROWS_PER_EXPLAINED_ROW = 100  # for the row limit, as an explanation takes many predictions


@dataclass(frozen=True)
class ServiceConfig:
    quantiles: Sequence[float]
    threshold: DecisionThreshold | None
    token: str | None
    max_rows: int
    max_body_bytes: int
    is_allowed_host: Callable[[str], bool]  # of the Host header; applies if `token` is None


class ModelService:
    """Maps each HTTP request to a JSON response."""

    def __init__(self, model: Any, config: ServiceConfig) -> None:
        self._config = config
        self._body_reader = BodyReader(config.max_body_bytes)
        parser = RecordParser(model.column_resolver_, model.columns_)
        predict = partial(
            compute_prediction_columns,
            model,
            quantiles=config.quantiles,
            threshold=config.threshold,
        )
        with suppress_warnings():  # this also validates the options before the server listens
            output_names = list(predict([dict.fromkeys(parser.used_names)]))
        max_explained_rows = max(1, config.max_rows // ROWS_PER_EXPLAINED_ROW)
        explain = partial(compute_explanation_columns, model)
        is_compact = isinstance(model, CompactModel)
        self._endpoints = {
            "/predict": ModelEndpoint(predict, parser, config.max_rows, allow_inline=is_compact),
            "/explain": ModelEndpoint(explain, parser, max_explained_rows),
        }
        max_rows = {path: endpoint.max_rows for path, endpoint in self._endpoints.items()}
        openapi = build_openapi_document(model, output_names, max_rows, config.token is not None)
        self._documents = {
            "/health": encode_json({"status": "ok"}),
            "/openapi.json": encode_json(openapi),
        }

    async def handle_request(self, request: web.BaseRequest) -> JsonResponse:
        try:
            return JsonResponse(await self._route_request(request))
        except RequestError as error:
            return JsonResponse(encode_json({"detail": error.detail}), error.status, error.headers)
        except Exception as error:
            log_exception_type(error)
            return JsonResponse(encode_json({"detail": "The model failed on this request."}), 500)

    async def _route_request(self, request: web.BaseRequest) -> bytes:
        path = request.path.rstrip("/")
        endpoint = self._endpoints.get(path)
        if endpoint is None and path not in self._documents:
            raise RequestError(404, "Not Found")
        methods = ("POST",) if endpoint else ("GET", "HEAD")
        if request.method not in methods:
            raise RequestError(405, "Method Not Allowed", {"Allow": ", ".join(methods)})
        if path != "/health":
            self._authorize_request(request)
        if endpoint is None:
            return self._documents[path]
        try:
            return await endpoint.handle_body(await self._body_reader.read_body(request))
        finally:
            self._body_reader.release_body(request)

    def _authorize_request(self, request: web.BaseRequest) -> None:
        if self._config.token is None:
            # DNS rebinding: a web page can resolve its own name to 127.0.0.1 and read responses.
            if not self._config.is_allowed_host(request.headers.get("Host", "localhost")):
                raise RequestError(403, "Without a token, the Host header must be a loopback host.")
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        is_valid = token.isascii() and hmac.compare_digest(token, self._config.token)
        if scheme.lower() != "bearer" or not is_valid:
            detail = "Send the header `Authorization: Bearer TOKEN`."
            raise RequestError(401, detail, {"WWW-Authenticate": "Bearer"})
