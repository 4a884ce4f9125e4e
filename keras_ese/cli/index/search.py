"""The commands `index search` and `index outliers`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_ese.cli.console import load_model, print_result
from keras_ese.cli.index import options
from keras_ese.cli.options import ChannelOption, JsonFlag, PageOption
from keras_ese.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np

_QUERY_HELP = (
    "A stored id; a mask image; a polygon, as [[x, y], ...] or in a .json file; or an image that "
    "is indexed or that --model segments, to search for each of its objects."
)
_MAX_PLOTTED_SHAPES = 300
_MAX_TABLE_WIDTH = 100_000

CountOption = Annotated[int, typer.Option("-k", "--count", min=1, help="The number to list.")]
PlotOption = Annotated[Path | None, typer.Option(help="An image file in which to draw the shapes.")]


def search_shapes(
    path: options.IndexArgument,
    queries: Annotated[list[str], typer.Argument(help=_QUERY_HELP)],
    k: CountOption = 10,
    point: Annotated[
        str | None, typer.Option(metavar="X,Y", help="Use only the object at this point.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model that segments a new image.")] = None,
    rerank: Annotated[bool, typer.Option("--rerank", help="Slower and more accurate.")] = False,
    max_distance: Annotated[float, typer.Option(help="The largest distance.")] = float("inf"),
    pixel_size: options.PixelSizeOption = None,
    page: PageOption = None,
    channels: ChannelOption = None,
    plot: PlotOption = None,
    as_json: JsonFlag = False,
    label: options.LabelFilter = None,
    source: options.SourceFilter = None,
    min_score: options.MinScoreFilter = None,
    min_area: options.AreaFilter = None,
    max_area: options.AreaFilter = None,
    unit: options.UnitFilter = None,
    on_border: options.BorderFilter = None,
    field: options.FieldFilter = None,
) -> None:
    """List the stored shapes that are nearest to each query."""
    from retrieval import ShapeIndex, plot_matches
    from retrieval.queries import resolve_query, select_query_at
    from retrieval.records import PIXEL_UNIT

    with ShapeIndex(path, create=False) as index:
        where = options.build_filter(
            index, label, source, min_score, min_area, max_area, unit, on_border, field
        )
        predictor = load_model(model) if model else None
        named_queries = []
        for text in queries:
            resolved = resolve_query(text, index, predictor, page, channels)
            named_queries += (
                resolved if point is None else [select_query_at(resolved, *_parse_point(point))]
            )
        is_calibrated = any(name != PIXEL_UNIT for name in index.list_units())
        match_lists = []
        for query in named_queries:
            query_pixel_size, query_unit = pixel_size, unit if pixel_size else None
            if pixel_size is None and is_calibrated and query.scale:
                query_pixel_size, query_unit = query.scale
            matches = index.search(
                query.shape,
                k,
                where=where,
                rerank=rerank,
                max_distance=max_distance,
                pixel_size=query_pixel_size,
                unit=query_unit,
            )
            match_lists.append(matches)
    results = list(zip(named_queries, match_lists, strict=True))
    if plot:
        _validate_plot_size(sum(1 + len(matches) for matches in match_lists))
        _save_plots(
            [plot_matches(query.shape, matches, query.image) for query, matches in results], plot
        )
    if as_json:
        rows = [
            {"query": query.name, "matches": [match.to_json() for match in matches]}
            for query, matches in results
        ]
        print_result({"results": rows}, as_json)
        return
    columns = "distance", "id", "label", "angle", "mirrored", "size_ratio", "source"
    for query, matches in results:
        print(f"{query.name}:" if matches else f"{query.name}: no match")
        _print_table([vars(match) for match in matches], columns)


def list_outliers(
    path: options.IndexArgument,
    k: CountOption = 10,
    plot: PlotOption = None,
    as_json: JsonFlag = False,
    label: options.LabelFilter = None,
    source: options.SourceFilter = None,
    min_score: options.MinScoreFilter = None,
    min_area: options.AreaFilter = None,
    max_area: options.AreaFilter = None,
    unit: options.UnitFilter = None,
    on_border: options.BorderFilter = None,
    field: options.FieldFilter = None,
) -> None:
    """List the shapes that are farthest from their nearest neighbours."""
    from retrieval import ShapeIndex
    from retrieval.plotting import plot_shapes

    with ShapeIndex(path, create=False) as index:
        where = options.build_filter(
            index, label, source, min_score, min_area, max_area, unit, on_border, field
        )
        outliers = index.outliers(k, where=where)
    if plot:
        _validate_plot_size(len(outliers))
        distances = [distance for _, distance in outliers]
        _save_plots([plot_shapes([shape for shape, _ in outliers], distances)], plot)
    rows = [{"oddness": distance, **shape.to_json()} for shape, distance in outliers]
    if as_json:
        print_result({"outliers": rows}, as_json)
    else:
        _print_table(rows, ("oddness", "id", "label", "area", "unit", "on_border", "source"))


def _parse_point(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError as error:
        raise ConfigError(f"--point must be X,Y, such as 120,45. Received: {text}") from error
    return x, y


def _format_cell(value: Any) -> str:
    if isinstance(value, bool | None):
        return {True: "yes", False: "no", None: "-"}[value]
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}"
    return str(value)


def _print_table(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*(_format_cell(row[name]) for name in columns))
    if rows:
        # Labels and paths are printed whole and literally.
        Console(width=_MAX_TABLE_WIDTH, markup=False, emoji=False).print(table)


def _validate_plot_size(shape_count: int) -> None:
    if shape_count > _MAX_PLOTTED_SHAPES:
        raise ConfigError(
            f"--plot draws up to {_MAX_PLOTTED_SHAPES} shapes, and this result has {shape_count}. "
            "Lower -k, or give --point."
        )


def _save_plots(images: list[np.ndarray], path: Path) -> None:
    """Write the images to one file, stacked vertically."""
    import numpy as np
    from PIL import Image

    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf"):
        raise ConfigError(f"--plot must end in .png, .jpg or .pdf. Received: {path}")
    width = max(image.shape[1] for image in images)
    padded_images = [
        np.pad(image, [(0, 0), (0, width - image.shape[1]), (0, 0)], constant_values=255)
        for image in images
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.vstack(padded_images)).save(path)
