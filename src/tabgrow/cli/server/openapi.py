"""Build the OpenAPI document of a model's endpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabgrow import __version__
from tabgrow.data.column_types import Column

type Json = dict[str, Any]

_ERROR_DESCRIPTIONS = {
    "400": "The body is not JSON.",
    "401": "The token is missing or invalid.",
    "408": "The body was not received in time.",
    "413": "The body is too large, or has too many rows.",
    "422": "A field is missing, unknown or unparsable. `detail` names it.",
    "503": "Too many requests, or too many bytes of request bodies, are in flight.",
}
# The JSON types and the description of a field, by the value type of its column.
_FIELD_TYPES = {
    "number": (["number", "string"], "A number, optionally with its unit."),
    "category": (["string", "number", "boolean"], "A category, known or new."),
    "date": (["string"], "A date or time in ISO 8601, such as 2024-01-31."),
    "text": (["string"], "Free text."),
}


def build_openapi_document(
    model: Any, prediction_names: Sequence[str], max_rows: Mapping[str, int], has_token: bool
) -> Json:
    """Return the document. `max_rows` has the row limit of each path."""
    record_schema = {
        "type": "object",
        "properties": {name: _describe_field(column) for name, column in model.columns_.items()},
        "required": list(model.column_resolver_.required),
    }
    if model.target_.regression:
        label_schema: Json = {"type": "number"}
        explanation_names = ["baseline"]
    else:
        label_schema = {"type": ["string", "number", "boolean"]}
        explanation_names = ["baseline", "probability"]
    explanation_names += [
        f"from_{name}" for name, column in model.columns_.items() if column.feature_count
    ]
    paths: Json = {}
    for path, names in [("/predict", prediction_names), ("/explain", explanation_names)]:
        fields = {name: {"type": "number"} for name in names} | {"prediction": label_schema}
        paths[path] = {"post": _describe_operation(path, fields, max_rows[path])}
    health_schema = _describe_object({"status": {"const": "ok"}})
    health_responses = {"200": _describe_response("The model is ready.", health_schema)}
    paths["/health"] = {"get": {"responses": health_responses, "security": []}}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"Predict {model.target_.name or 'the target'}", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": {"Record": record_schema},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if has_token else [],
    }


def _describe_operation(path: str, output_fields: Json, max_rows: int) -> Json:
    record_reference = {"$ref": "#/components/schemas/Record"}
    request_schema = {"type": "array", "items": record_reference, "maxItems": max_rows}
    response_schema = {"type": "array", "items": _describe_object(output_fields)}
    error_schema = _describe_object({"detail": {"type": "string"}})
    responses = {"200": _describe_response("One record for each row.", response_schema)}
    for status, description in _ERROR_DESCRIPTIONS.items():
        responses[status] = _describe_response(description, error_schema)
    return {
        "operationId": path.removeprefix("/"),
        "requestBody": {"required": True, "content": _describe_content(request_schema)},
        "responses": responses,
    }


def _describe_field(column: Column) -> Json:
    """Categories are not listed, because a rare one would disclose its training rows."""
    if not column.feature_count:
        return {"description": "Ignored."}
    if column.is_hashed:
        return {"type": ["string", "integer", "null"], "description": "The ID of the entity."}
    types, description = _FIELD_TYPES[column.value_type]
    return {"type": [*types, "null"], "description": description}


def _describe_object(properties: Json) -> Json:
    return {"type": "object", "properties": properties}


def _describe_content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _describe_response(description: str, schema: Json) -> Json:
    return {"description": description, "content": _describe_content(schema)}
