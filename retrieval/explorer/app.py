"""The explorer's HTTP server. It is read-only, and requests name sources and ids, never paths."""

from base64 import b64encode
from collections.abc import Awaitable, Callable
from pathlib import Path
from threading import Lock
from typing import Annotated, Any

import cv2
import numpy as np
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from keras_ese.errors import EseError
from keras_ese.imaging.drawing import to_display_rgb
from keras_ese.inference.predictor import Predictor
from retrieval import Filter, ShapeIndex, Source
from retrieval.filters import parse_field_criteria
from retrieval.plotting import draw_shape_crop, read_display_image

_PAGE_SIZE = 30
_MAX_DRAWN_SHAPES = 5_000
_MAX_IMAGE_SIDE = 2048
_MAX_UPLOAD_BYTES = 256 << 20
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    # Another index served on this port would have different shapes under the same ids.
    "Cache-Control": "no-store",
}


class SearchRequest(BaseModel):
    """A search for a stored shape or a polygon. With neither, it requests the outliers."""

    id: int | None = None
    polygon: list[tuple[float, float]] | None = None
    k: int = Field(24, ge=1, le=200)
    rerank: bool = False
    pixel_size: float | None = None
    label: str | None = None
    source: str | None = None
    min_score: float | None = None
    min_area: float | None = None
    max_area: float | None = None
    unit: str | None = None
    on_border: bool | None = None
    fields: list[str] = []

    def to_filter(self) -> Filter:
        conditions = self.model_dump(
            exclude={"id", "polygon", "k", "rerank", "pixel_size", "fields"}
        )
        return Filter(**conditions, fields=parse_field_criteria(self.fields))


def create_app(index: ShapeIndex, model: Predictor | None = None) -> FastAPI:
    """Create the application that serves `index`. With `model`, it also segments uploads."""
    app = FastAPI(openapi_url=None)
    # Checking the Host header prevents DNS rebinding.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    model_lock = Lock()

    @app.middleware("http")
    async def reject_cross_origin(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if request.headers.get("origin") not in (None, f"http://{request.headers.get('host')}"):
            return JSONResponse({"detail": "Cross-origin requests are not allowed."}, 403)
        response = await call_next(request)
        response.headers.update(_RESPONSE_HEADERS)
        return response

    @app.exception_handler(EseError)
    def handle_error(_: Request, error: EseError) -> Response:
        return JSONResponse({"detail": str(error)}, 400)

    def require_source(name: str) -> Source:
        if source := index.get_source(name):
            return source
        raise HTTPException(404, f"The index has no source {name}.")

    @app.get("/api/info")
    def get_info() -> dict[str, Any]:
        return index.info() | {"model": model is not None}

    @app.get("/api/sources")
    def list_sources(
        containing: str = "", start: Annotated[int, Query(ge=0)] = 0
    ) -> dict[str, Any]:
        page = index.list_sources(containing, start, _PAGE_SIZE + 1)
        rows = [
            {"name": source.name, "has_image": source.image is not None}
            for source in page[:_PAGE_SIZE]
        ]
        return {"sources": rows, "more": len(page) > _PAGE_SIZE}

    @app.get("/api/source")
    def get_source(name: str) -> Response:
        shapes = index.shapes(Filter(source=name), _MAX_DRAWN_SHAPES + 1)
        rows = [shape.to_json() for shape in shapes[:_MAX_DRAWN_SHAPES]]
        return _build_image_response(
            read_display_image(require_source(name)),
            rows,
            is_truncated=len(shapes) > _MAX_DRAWN_SHAPES,
        )

    @app.get("/api/thumbnail")
    def get_thumbnail(name: str) -> Response:
        pixels = read_display_image(require_source(name))
        if pixels is None:
            raise HTTPException(404, f"The image of {name} cannot be read.")
        return Response(_encode_jpeg(pixels, 200), media_type="image/jpeg")

    @app.get("/api/crop")
    def get_shape_crop(id: int) -> Response:
        shape = index.get(id)
        return Response(
            _encode_jpeg(draw_shape_crop(read_display_image(shape), shape.polygon)),
            media_type="image/jpeg",
        )

    @app.post("/api/search")
    def search_shapes(request: SearchRequest) -> list[dict[str, Any]]:
        query = request.id if request.polygon is None else request.polygon
        if query is None:
            outliers = index.outliers(request.k, where=request.to_filter())
            return [shape.to_json() | {"distance": distance} for shape, distance in outliers]
        matches = index.search(
            query,
            request.k,
            where=request.to_filter(),
            rerank=request.rerank,
            pixel_size=request.pixel_size,
            unit=request.unit if request.pixel_size else None,
        )
        return [match.to_json() for match in matches]

    def segment_photo(model: Predictor, content: bytes) -> Response:
        with model_lock:
            instances = model.segment(content)
        rows = zip(
            instances.polygons.tolist(), instances.names, instances.scores.tolist(), strict=True
        )
        shapes = [dict(zip(("polygon", "label", "score"), row, strict=True)) for row in rows]
        pixels = instances.read_pixels()
        assert pixels is not None, "The instances of `content` keep it as their image."
        return _build_image_response(to_display_rgb(pixels), shapes)

    @app.post("/api/photo")
    async def upload_photo(request: Request) -> Response:
        if model is None:
            raise HTTPException(404, "To upload a photo, start the explorer with --model.")
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > _MAX_UPLOAD_BYTES:
                raise HTTPException(413, f"A photo must be at most {_MAX_UPLOAD_BYTES >> 20} MB.")
        return await run_in_threadpool(segment_photo, model, bytes(content))

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _build_image_response(
    pixels: np.ndarray | None, shapes: list[dict[str, Any]], is_truncated: bool = False
) -> Response:
    """Return an image and its outlines as the JSON that the page draws."""
    image = None
    if pixels is not None:
        url = "data:image/jpeg;base64," + b64encode(_encode_jpeg(pixels)).decode()
        image = {"url": url, "height": pixels.shape[0], "width": pixels.shape[1]}
    return JSONResponse({"image": image, "shapes": shapes, "more": is_truncated})


def _encode_jpeg(pixels: np.ndarray, max_side: int = _MAX_IMAGE_SIDE) -> bytes:
    scale = min(1, max_side / max(pixels.shape))
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    resized = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", resized[..., ::-1])[1].tobytes()
