"""The `keras-ese export` command."""

from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import load_model, print_result
from keras_ese.cli.options import JsonFlag
from keras_ese.common.validation import validate_choice
from keras_ese.errors import ModelError


def export(
    model: Annotated[str, typer.Argument(help="A .keras file, a run directory or a preset.")],
    directory: Annotated[
        Path, typer.Argument(help="The export's base directory, which contains its versions.")
    ],
    format: Annotated[str, typer.Option(help="savedmodel, openvino or onnx.")] = "savedmodel",
    int8: Annotated[
        Path | None,
        typer.Option(
            metavar="IMAGES", help="Calibration images for 8-bit quantization (openvino only)."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Export a model, with its pre- and postprocessing, as the next version in a directory."""
    from keras_ese.data.inputs import find_inputs
    from keras_ese.runtimes.manifest import EXPORT_FORMATS

    validate_choice("format", format, EXPORT_FORMATS)
    calibration_images = list(find_inputs([int8])) if int8 else None
    segmenter = load_model(model)
    if not hasattr(segmenter, "export"):
        raise ModelError(f"{model} is an export already. Pass the original .keras file instead.")
    version_directory = segmenter.export(directory, format, int8=calibration_images)
    file_paths = [path for path in version_directory.rglob("*") if path.is_file()]
    result = {
        "path": str(version_directory),
        "version": int(version_directory.name),
        "format": format,
        "bytes": sum(path.stat().st_size for path in file_paths),
        "classes": list(segmenter.info.class_names),
    }
    print_result(result, as_json)
