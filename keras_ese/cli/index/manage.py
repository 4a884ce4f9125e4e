"""The commands `index remove`, `index info` and `index export`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import drop_empty_values, print_result
from keras_ese.cli.index import options
from keras_ese.cli.options import JsonFlag
from keras_ese.errors import ConfigError


def remove_shapes(
    path: options.IndexArgument,
    sources: Annotated[
        list[str] | None, typer.Argument(help="Source names or image paths.")
    ] = None,
    ids: Annotated[list[int] | None, typer.Option("--id", help="A shape id. Repeatable.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove sources or single shapes. If any of them is unknown, nothing is removed."""
    from retrieval import ShapeIndex
    from retrieval.queries import resolve_source_names

    if not sources and not ids:
        raise ConfigError("Name a source to remove, or give --id.")
    with ShapeIndex(path, create=False) as index:
        names = resolve_source_names(index, sources or ())
        removed_count = index.remove(names, ids=[index.get(id_).id for id_ in ids or ()])
        print_result({"shapes_removed": removed_count, "shapes": len(index)}, as_json)


def print_info(path: options.IndexArgument, as_json: JsonFlag = False) -> None:
    """Summarize the contents of an index."""
    from retrieval import ShapeIndex

    with ShapeIndex(path, create=False) as index:
        info = index.info()
    print_result(info if as_json else drop_empty_values(info), as_json)


def export_vectors(
    path: options.IndexArgument,
    out: Annotated[Path, typer.Argument(help="The .npz file to write, with `ids` and `vectors`.")],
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
    """Write the descriptor vectors and their ids, for clustering."""
    import numpy as np

    from retrieval import ShapeIndex

    if out.suffix != ".npz":
        raise ConfigError(f"{out}: the filename must end in .npz.")
    with ShapeIndex(path, create=False) as index:
        where = options.build_filter(
            index, label, source, min_score, min_area, max_area, unit, on_border, field
        )
        ids, vectors = index.vectors(where)
    out.parent.mkdir(parents=True, exist_ok=True)
    np.savez(out, ids=ids, vectors=vectors)
    print_result({"file": str(out), "shapes": len(ids), "dimensions": vectors.shape[1]}, as_json)
