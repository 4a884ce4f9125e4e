"""The statistics and faults of a dataset, and how well codecs can represent its objects."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_ese.common.notebook import Report
from keras_ese.data import Dataset, Fault, Sample
from keras_ese.data.builder import MISSING_IMAGE, UNREADABLE_IMAGE
from keras_ese.data.faults import BOX_ADVICE, BOX_ONLY, count_faults_by_kind
from keras_ese.errors import ImageError
from keras_ese.evaluation.reconstruction import (
    MAX_EVALUATED_SHAPES,
    GroundTruthShape,
    compute_mask_ious,
    reconstruct_cross_validated,
    sample_ground_truth_shapes,
)
from keras_ese.evaluation.reconstruction_plots import plot_worst_reconstructions
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.regions import compute_region_area, is_self_intersecting, region_to_polygons

# Like `ProgressWrapper`, but it also takes the description of the current stage.
type StageProgressWrapper = Callable[[Sequence[Any], str], Iterable[Any]]

# The signature and the basis of each codec in the report.
_ENCODINGS = (
    ("outline", "eigen"),
    ("box_radial", "eigen"),
    ("radial", "eigen"),
    ("radial", "chebyshev"),
)
_COEFFICIENT_COUNTS = (8, 16, 32, 64)
_PERCENTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}
# The images of a larger dataset are subsampled with a constant stride.
_MAX_DECODED_IMAGES = 5000
_MIN_INSTANCES_PER_CLASS = 10
_MAX_LISTED_CLASSES = 8
_MIN_LONG_SIDE_PIXELS = 4

# For each count in the report: the fraction of the objects above which to warn, and the warning.
_OBJECT_WARNINGS = {
    "tiny_objects": (
        0.05,
        f"are shorter than {_MIN_LONG_SIDE_PIXELS} px, and will be hard to detect.",
    ),
    "objects_with_holes": (0.1, "have holes, which an outline fills."),
    "objects_in_pieces": (
        0.05,
        "are in several pieces, which training merges into one outline. If the pieces are "
        "separate objects, train with --set pieces=split.",
    ),
}


def check(dataset: Dataset, track_stage: StageProgressWrapper | None = None) -> Report:
    """Inspect a dataset before training, as `keras-ese check` does.

    Args:
        dataset: The images and their annotations. Missing and unreadable images are reported.
        track_stage: A progress wrapper such as `tqdm.tqdm`. It is called with the items and the
            description of each stage, and must yield those items.

    Returns:
        A dictionary that a notebook displays as a table. It has the counts and sizes of the images
        and objects, the mean reconstruction IoU by codec and coefficient count (`codec_iou`), the
        `faults`, and `advice` as a list of sentences. Its attribute `picture` is a Pillow image of
        the worst reconstructions, or `None` if the dataset has no objects.

    Example:
        ```python
        report = keras_ese.check(keras_ese.Dataset.load("leaves/"))
        print(report["codec_iou"]["outline eigen"]["32"], report["advice"])
        report.image.save("worst.png")
        ```
    """
    track_stage = track_stage or (lambda items, _description: items)
    shapes = sample_ground_truth_shapes(dataset, MAX_EVALUATED_SHAPES)
    image_types, decoding_faults = _decode_images(dataset, track_stage)
    faults = [*dataset.faults, *decoding_faults]
    fault_counts = count_faults_by_kind(faults)
    labels = np.concatenate([sample.labels for sample in dataset])
    class_counts = np.bincount(labels[labels >= 0], minlength=len(dataset.class_names)).tolist()
    image_long_sides = [max(sample.height, sample.width) for sample in dataset]
    report = Report(
        format=dataset.format,
        images=len(dataset),
        instances=len(labels),
        classes=list(dataset.class_names),
        instances_per_class=dict(zip(dataset.class_names, class_counts, strict=True)),
        crowd_regions=sum(int(sample.crowd.sum()) for sample in dataset),
        missing_images=fault_counts.get(MISSING_IMAGE, 0),
        empty_images=sum(not len(sample.labels) for sample in dataset),
        image_types=image_types,
        image_long_side=_compute_percentiles(image_long_sides),
        objects_per_image=_compute_percentiles([len(sample.labels) for sample in dataset]),
        **_compute_object_statistics(dataset, track_stage),
        codec_iou=_compute_codec_ious(shapes, track_stage),
        fault_counts=fault_counts,
        faults=[fault._asdict() for fault in sorted(faults, key=lambda fault: fault.file)],
    )
    report["advice"] = list(_generate_advice(report))
    report.image = plot_worst_reconstructions(shapes, dataset.class_names) if shapes else None
    return report


def _compute_percentiles(values: Sequence[float] | np.ndarray) -> dict[str, float]:
    if not len(values):
        return {}
    percentiles = np.percentile(values, list(_PERCENTILES.values())).round(1).tolist()
    return dict(zip(_PERCENTILES, percentiles, strict=True))


def _decode_images(
    dataset: Dataset, track_stage: StageProgressWrapper
) -> tuple[dict[str, int], list[Fault]]:
    """Count the images by pixel type, and find those with a valid header but corrupt data."""
    samples = [sample for sample in dataset if sample.content is not None or sample.path.is_file()]
    stride = 1 + len(samples) // _MAX_DECODED_IMAGES
    type_counts: Counter[str] = Counter()
    faults = []
    for sample in track_stage(samples[::stride], "Reading images"):
        try:
            pixels = sample.image()
        except ImageError as error:
            faults.append(Fault.from_image_error(sample.path, UNREADABLE_IMAGE, error))
        else:
            layout = {1: "grey", 3: "RGB"}.get(pixels.shape[2], f"{pixels.shape[2]}-channel")
            type_counts[f"{pixels.dtype} {layout}"] += 1
    return dict(type_counts), faults


def _compute_object_statistics(
    dataset: Dataset, track_stage: StageProgressWrapper
) -> dict[str, Any]:
    rows = [
        row
        for sample in track_stage(dataset, "Measuring objects")
        for row in _measure_objects(sample)
    ]
    table = np.array(rows, float).reshape(-1, 5)
    long_sides, areas, piece_counts, has_holes, has_self_intersection = table.T
    return {
        "object_long_side": _compute_percentiles(long_sides),
        "object_area": _compute_percentiles(areas),
        "tiny_objects": int((long_sides < _MIN_LONG_SIDE_PIXELS).sum()),
        "objects_in_pieces": int((piece_counts > 1).sum()),
        "objects_with_holes": int(has_holes.sum()),
        "self_crossing_objects": int(has_self_intersection.sum()),
    }


def _measure_objects(sample: Sample) -> Iterator[tuple[float, float, int, bool, bool]]:
    """Yield `(long_side, area, piece_count, has_holes, has_self_intersection)` for each object."""
    for row in np.flatnonzero(~sample.crowd).tolist():
        region = sample.regions[row]
        pieces = Polygons.from_arrays(region_to_polygons(region, sample.height, sample.width))
        area = compute_region_area(region, sample.height, sample.width)
        long_side = np.ptp(pieces.points, axis=0).max()
        # The pieces are outer boundaries, so their area includes the holes.
        has_holes = pieces.compute_areas().sum() > area + 0.5
        yield long_side, area, len(pieces), has_holes, is_self_intersecting(region)


def _compute_codec_ious(
    shapes: Sequence[GroundTruthShape], track_stage: StageProgressWrapper
) -> dict[str, dict[str, float]]:
    """Return the cross-validated mean IoU by encoding, then by coefficient count."""
    if not shapes:
        return {}
    table: dict[str, dict[str, float]] = {}
    cases = [(*encoding, count) for encoding in _ENCODINGS for count in _COEFFICIENT_COUNTS]
    for signature, basis, coefficient_count in track_stage(cases, "Fitting codecs"):
        outlines = reconstruct_cross_validated(
            shapes, signature=signature, basis=basis, num_coefficients=coefficient_count
        )
        mean_iou = round(float(compute_mask_ious(shapes, outlines).mean()), 3)
        table.setdefault(f"{signature} {basis}", {})[str(coefficient_count)] = mean_iou
    return table


def _generate_advice(report: Report) -> Iterator[str]:
    if report["missing_images"]:
        yield f"{report['missing_images']:,} images are missing. Training needs them."
    if unreadable_count := report["fault_counts"].get(UNREADABLE_IMAGE):
        yield f"{unreadable_count:,} images cannot be read. Replace or remove them before training."
    if box_count := report["fault_counts"].get(BOX_ONLY):
        yield f"{box_count:,} boxes are left out of training. {BOX_ADVICE}"
    if not report["codec_iou"]:
        yield "There is no object to learn from. Crowd regions are ignored in training."
        return

    iou = report["codec_iou"]["outline eigen"]["32"]
    rating = "well" if iou >= 0.85 else "roughly" if iou >= 0.7 else "poorly"
    yield f"Outlines fit these objects {rating}: a mean IoU of {iou:.2f} with 32 coefficients."

    rare_classes = [
        name
        for name, count in report["instances_per_class"].items()
        if 0 < count < _MIN_INSTANCES_PER_CLASS
    ]
    if rare_classes:
        names = ", ".join(rare_classes[:_MAX_LISTED_CLASSES])
        if len(rare_classes) > _MAX_LISTED_CLASSES:
            names += f" and {len(rare_classes) - _MAX_LISTED_CLASSES} more"
        yield f"Under {_MIN_INSTANCES_PER_CLASS} objects are too few to learn a class: {names}."

    object_count = report["instances"] - report["crowd_regions"]
    for key, (max_fraction, warning) in _OBJECT_WARNINGS.items():
        if report[key] > max_fraction * object_count:
            yield f"{report[key] / object_count:.0%} of the objects {warning}"
