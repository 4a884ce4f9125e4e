"""TF Serving's REST endpoints: predict, metadata and status."""

import asyncio
import json
import re
from base64 import b64decode
from typing import Any

import numpy as np
import orjson
import tensorflow as tf
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from google.protobuf.json_format import MessageToDict
from starlette.requests import ClientDisconnect
from tensorflow_serving.apis.model_pb2 import ModelSpec

from keras_ese.runtimes.protocol import HTTP_STATUS_BY_GRPC_CODE, NamedArrays, RpcError
from keras_ese.server.model_manager import ModelManager, ResolvedSignature

_PATH_PATTERN = re.compile(
    r"(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>\w+))?"
    r"(?P<endpoint>:predict|/metadata|)"
)
_UPLOAD_TIMEOUT_SECONDS = 30


def create_rest_app(manager: ModelManager, max_body_bytes: int) -> FastAPI:
    """Create the ASGI application that handles `/v1/models/...`.

    Args:
        manager: The manager of the served model.
        max_body_bytes: The maximum size of a request body. Larger requests get HTTP 413.
    """
    app = FastAPI(openapi_url=None)

    async def handle_request(request: Request) -> Response:
        path_match = _PATH_PATTERN.fullmatch(request.path_params["path"])
        is_post = request.method == "POST"
        if not path_match or is_post != (path_match["endpoint"] == ":predict"):
            raise _make_argument_error(f"Malformed request: {request.method} {request.url.path}")
        model_spec = ModelSpec(
            name=path_match["name"],
            version={"value": int(path_match["version"])} if path_match["version"] else None,
            version_label=path_match["label"],
        )
        if not is_post:
            is_metadata = path_match["endpoint"] == "/metadata"
            get_message = manager.get_metadata if is_metadata else manager.get_status
            content = MessageToDict(
                await run_in_threadpool(get_message, model_spec),  # It may load a version.
                always_print_fields_with_no_presence=True,
                preserving_proto_field_name=True,
            )
            return _make_json_response(content)
        with manager.acquire_queue_slot():
            body = await _read_body(request, max_body_bytes)
            if body is None:
                message = f"The request body exceeds the limit of {max_body_bytes:,} bytes."
                return _make_json_response({"error": message}, 413)
            return await run_in_threadpool(_handle_predict, manager, model_spec, body)

    @app.exception_handler(RpcError)
    async def handle_rpc_error(_: Request, error: RpcError) -> Response:
        status_code = HTTP_STATUS_BY_GRPC_CODE.get(error.code, 500)
        return _make_json_response({"error": error.message}, status_code)

    app.add_route("/v1/models/{path:path}", handle_request, ["GET", "POST"])
    return app


async def _read_body(request: Request, max_bytes: int) -> bytearray | None:
    """Return the request body, or `None` as soon as it is known to exceed `max_bytes`."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        return None
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    return None
    except TimeoutError, ClientDisconnect:
        raise RpcError(
            "DEADLINE_EXCEEDED",
            f"The request body was not received within {_UPLOAD_TIMEOUT_SECONDS} s.",
        ) from None
    return body


def _handle_predict(manager: ModelManager, model_spec: ModelSpec, body: bytearray) -> Response:
    """Run a request, and respond in its format: columns for `inputs`, rows for `instances`."""
    try:
        content = json.loads(body)  # TF Serving accepts NaN, which orjson rejects.
    except (ValueError, RecursionError) as error:
        raise _make_argument_error(f"JSON Parse error: {error}") from None
    if not isinstance(content, dict) or ("instances" in content) == ("inputs" in content):
        raise _make_argument_error(
            "The body must be a JSON object with exactly one of 'instances' and 'inputs'."
        )
    signature_name = content.get("signature_name", "")
    try:
        model_spec.signature_name = signature_name
    except TypeError, ValueError:
        raise _make_argument_error(
            f"'signature_name' must be a string. Received: {type(signature_name).__name__}."
        ) from None
    signature = manager.resolve_signature(model_spec)
    if "inputs" in content:
        outputs = manager.predict(signature, _parse_columns(signature, content["inputs"]))
        return _make_json_response({"outputs": outputs})
    outputs = manager.predict(signature, _parse_rows(signature, content["instances"]))
    rows = zip(*outputs.values(), strict=True)
    predictions = [dict(zip(outputs, row, strict=True)) for row in rows]
    return _make_json_response({"predictions": predictions})


def _parse_rows(signature: ResolvedSignature, rows: Any) -> NamedArrays:
    """Convert the value of `instances` to input arrays."""
    if not isinstance(rows, list) or not rows:
        raise _make_argument_error("'instances' must be a list of one or more rows.")
    if not all(map(_has_input_names, rows)):
        return _parse_columns(signature, rows)
    for row in rows:
        signature.validate_input_names(row)
    return _parse_columns(signature, {name: [row[name] for row in rows] for name in rows[0]})


def _parse_columns(signature: ResolvedSignature, columns: Any) -> NamedArrays:
    """Convert the value of `inputs` to input arrays. Unknown names are ignored."""
    expected_inputs = signature.definition.inputs
    if not _has_input_names(columns):
        if len(expected_inputs) != 1:
            raise _make_argument_error(
                f"Signature {signature.name} requires the named inputs {sorted(expected_inputs)}."
            )
        columns = dict.fromkeys(expected_inputs, columns)
    signature.validate_input_names(columns.keys() & set(expected_inputs))
    return {
        name: _parse_tensor(name, columns[name], tf.as_dtype(tensor_info.dtype))
        for name, tensor_info in expected_inputs.items()
    }


def _has_input_names(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _parse_tensor(name: str, value: Any, dtype: tf.DType) -> np.ndarray:
    try:
        elements = np.array(value, object)
        values = [_parse_element(element, dtype) for element in elements.ravel()]
        return np.array(values, dtype.as_numpy_dtype).reshape(elements.shape)
    except (ValueError, OverflowError) as error:
        expected = (
            'strings, or {"b64": ...} of standard base64' if dtype == tf.string else dtype.name
        )
        raise _make_argument_error(
            f"Input {name} must be a tensor of {expected}: {error}"
        ) from None


def _parse_element(element: Any, dtype: tf.DType) -> int | float | bytes:
    if dtype != tf.string:
        if type(element) is int or (type(element) is float and dtype.is_floating):
            return element
    elif isinstance(element, str):
        return element.encode()
    elif isinstance(element, dict) and element.keys() == {"b64"}:
        return b64decode(str(element["b64"]).replace("\n", ""), validate=True)
    raise ValueError(f"received {element!r:.50}")


def _make_json_response(content: Any, status_code: int = 200) -> Response:
    def convert_to_builtin(value: np.ndarray | bytes) -> Any:
        return value.decode() if isinstance(value, bytes) else value.tolist()

    body = orjson.dumps(content, default=convert_to_builtin, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status_code, media_type="application/json")


def _make_argument_error(message: str) -> RpcError:
    return RpcError("INVALID_ARGUMENT", message)
