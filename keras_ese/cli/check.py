"""The `keras-ese check` command."""

import logging
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_ese.cli.console import drop_empty_values, format_iou_table, print_result, track_progress
from keras_ese.cli.options import ChannelOption, JsonFlag, PageOption

# The limit applies to the text report. The JSON report lists every fault.
_MAX_FAULTS_PER_KIND = 5
_PICTURE_HELP = "The PNG file for the worst reconstructions. Default: a temporary file."


def check(
    data: Annotated[Path, typer.Argument(help="A dataset directory or an annotation file.")],
    split: Annotated[str | None, typer.Option(help="The split to check. Default: train.")] = None,
    plot_path: Annotated[Path | None, typer.Option("--picture", help=_PICTURE_HELP)] = None,
    page: PageOption = None,
    channels: ChannelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Report a dataset's statistics and faults, and how well outlines represent its objects."""
    from keras_ese.data import Dataset
    from keras_ese.evaluation import dataset_check

    # The report lists the faults, so the loader's warning about them would be a duplicate.
    dataset_logger = logging.getLogger(Dataset.__module__)
    dataset_logger.disabled = True
    try:
        dataset = Dataset.load(data, split, page=page, channels=channels, keep_missing=True)
    finally:
        dataset_logger.disabled = False
    report = dataset_check.check(dataset, track_progress)
    result: dict[str, Any] = {
        "splits": list(Dataset.splits(data)),
        "split": dataset.split_name,
        **report,
        "picture": None,
    }
    if report.image:
        plot_path = plot_path or Path(tempfile.mkdtemp(prefix="keras-ese-")) / "worst-fits.png"
        plot_path.parent.mkdir(parents=True, exist_ok=True)
        report.image.save(plot_path, "PNG")
        result["picture"] = str(plot_path)
    print_result(result if as_json else _summarize_result(result), as_json)
    if not as_json:
        print("", *result["advice"], sep="\n")


def _summarize_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of the text report, with tables as rows and without empty values."""
    summary = drop_empty_values(result)
    for key in ("advice", "faults", "fault_counts"):
        summary.pop(key, None)
    class_counts = {name: count for name, count in result["instances_per_class"].items() if count}
    summary["classes"] = f"{len(class_counts)} with objects, of {len(result['classes'])}"
    summary["instances_per_class"] = class_counts
    for key in ("image_long_side", "objects_per_image", "object_long_side", "object_area"):
        if result[key]:
            summary[key] = "{min:.0f} to {max:.0f}, median {median:.0f}".format(**result[key])
    if result["codec_iou"]:
        summary["codec_iou"] = format_iou_table(result["codec_iou"], title="coefficients")
    for kind, count in result["fault_counts"].items():
        faults = [fault for fault in result["faults"] if fault["kind"] == kind]
        details_by_file: dict[str, list[str]] = {}
        for fault in faults[:_MAX_FAULTS_PER_KIND]:
            details_by_file.setdefault(fault["file"], []).append(fault["detail"])
        summary[f"fault: {kind} ({count:,})"] = {
            file: "; ".join(details) for file, details in details_by_file.items()
        }
    return summary
