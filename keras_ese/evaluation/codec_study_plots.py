"""The figures of a `CodecStudy`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_ese.evaluation.codec_study import (
    SENSITIVITY_COEFFICIENT_COUNT,
    SENSITIVITY_ENCODINGS,
    CodecStudy,
)

_AXIS_LABELS = {
    "points": "points",
    "coefficients": "coefficients",
    "noise": (
        f"noise, as a fraction of each of {SENSITIVITY_COEFFICIENT_COUNT} coefficients' "
        "mean magnitude"
    ),
}
# Matplotlib's default color cycle repeats after this many lines.
_COLOR_CYCLE_LENGTH = 10


def save_figures(study: CodecStudy, report: dict[str, Any], output_directory: Path) -> list[Path]:
    """Plot the error curves, the coefficient distributions and the eigencontours as PNG files.

    Args:
        study: The study to plot.
        report: The result of `study.compute_report`.
        output_directory: The directory for the files. It is created if it is missing.

    Returns:
        The paths of the files.
    """
    figures = {
        f"error_by_{variable}": _plot_error_curves(report[f"iou_by_{variable}"], variable)
        for variable in _AXIS_LABELS
    }
    figures["distributions"] = _plot_coefficient_distributions(study)
    figures["eigencontours"] = _plot_eigencontours(study)
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for name, figure in figures.items():
        path = output_directory / f"{name}.png"
        figure.savefig(path)
        paths.append(path)
    return paths


def _plot_error_curves(table: dict[str, dict[float, float]], variable: str) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for index, (encoding, ious) in enumerate(table.items()):
        errors = 1 - np.array(list(ious.values()))
        line_format = "o-" if index < _COLOR_CYCLE_LENGTH else "ks-"
        axes.plot(list(ious), errors, line_format, label=encoding)
    axes.set(
        xlabel=_AXIS_LABELS[variable], ylabel="reconstruction error, 1 - mean IoU", ylim=(0, None)
    )
    if variable != "noise":
        ticks = sorted({count for ious in table.values() for count in ious})
        axes.set_xscale("log")
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
    axes.legend()
    return figure


def _plot_coefficient_distributions(study: CodecStudy) -> Figure:
    figure = Figure(figsize=(16, 10), layout="constrained")
    subfigures = figure.subfigures(len(SENSITIVITY_ENCODINGS), squeeze=False).flat
    for encoding, subfigure in zip(SENSITIVITY_ENCODINGS, subfigures, strict=True):
        subfigure.suptitle(encoding)
        coefficients = study.encode_shapes(encoding, SENSITIVITY_COEFFICIENT_COUNT).coefficients
        axes_row = subfigure.subplots(1, SENSITIVITY_COEFFICIENT_COUNT)
        for axes, values in zip(axes_row, coefficients.T, strict=True):
            axes.hist(values, 40, range=tuple(np.percentile(values, [0.5, 99.5])))
            axes.set_title(f"{values.mean():.2g} ± {values.std():.2g}", fontsize=10)
            axes.set_yticks([])
    return figure


def _plot_eigencontours(study: CodecStudy) -> Figure:
    encodings = ("radial eigen", "outline eigen")
    figure = Figure(figsize=(16, 5), layout="constrained")
    subfigures = figure.subfigures(len(encodings), squeeze=False).flat
    for encoding, subfigure in zip(encodings, subfigures, strict=True):
        subfigure.suptitle(f"{encoding}: the mean shape, and ±2 standard deviations")
        codec = study.fit_codec(encoding, SENSITIVITY_COEFFICIENT_COUNT)
        coefficients = study.encode_shapes(encoding, SENSITIVITY_COEFFICIENT_COUNT).coefficients
        axes_row = subfigure.subplots(1, SENSITIVITY_COEFFICIENT_COUNT)
        for axes, component, std in zip(axes_row, codec.basis, coefficients.std(0), strict=True):
            for z_score, color in ((0, "gray"), (2, "C3"), (-2, "C0")):
                outline = codec.mean + z_score * std * component
                axes.fill(*outline.T, fill=False, color=color)
            axes.set_aspect("equal")
            axes.invert_yaxis()
            axes.set_axis_off()
    return figure
