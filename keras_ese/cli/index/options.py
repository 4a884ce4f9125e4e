"""The arguments and filter options that the index commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from retrieval import Filter, ShapeIndex


def _make_filter_option(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Filters")


IndexArgument = Annotated[Path, typer.Argument(metavar="INDEX", help="The index directory.")]
PixelSizeOption = Annotated[
    float | None, typer.Option(help="The side of a pixel, in --unit. Default: each calibration.")
]
LabelFilter = Annotated[
    list[str] | None, _make_filter_option("--label", "--class", help="A class name. Repeatable.")
]
SourceFilter = Annotated[
    list[str] | None, _make_filter_option(help="A source name or an image path. Repeatable.")
]
MinScoreFilter = Annotated[
    float | None, _make_filter_option(help="The lowest score. Excludes shapes that have none.")
]
AreaFilter = Annotated[
    float | None, _make_filter_option(help="An area, in the square of the sources' unit.")
]
UnitFilter = Annotated[
    str | None, _make_filter_option(help="The unit of the sources' pixel size, such as um or px.")
]
BorderFilter = Annotated[
    bool | None,
    _make_filter_option("--on-border/--not-on-border", help="Whether it touches the image border."),
]
FieldFilter = Annotated[
    list[str] | None, _make_filter_option(help="NAME=VALUE or NAME=LOW..HIGH. Repeatable.")
]


def build_filter(
    index: ShapeIndex,
    labels: list[str] | None,
    sources: list[str] | None,
    min_score: float | None,
    min_area: float | None,
    max_area: float | None,
    unit: str | None,
    on_border: bool | None,
    fields: list[str] | None,
) -> Filter:
    """Convert the values of the filter options into a `Filter` for `index`."""
    from retrieval.filters import Filter, parse_field_criteria
    from retrieval.queries import resolve_source_names

    return Filter(
        label=labels or None,
        source=resolve_source_names(index, sources) if sources else None,
        min_score=min_score,
        min_area=min_area,
        max_area=max_area,
        unit=unit,
        on_border=on_border,
        fields=parse_field_criteria(fields or ()),
    )
