"""Evaluation of a model against the ground-truth masks of a dataset."""

from functools import cached_property, partial
from itertools import compress

import numpy as np

from keras_ese.common.concurrency import prefetch_map
from keras_ese.common.notebook import Report
from keras_ese.common.progress import ProgressWrapper
from keras_ese.data import Dataset
from keras_ese.errors import DataError
from keras_ese.evaluation.average_precision import IouType, compute_precisions, compute_voc_map
from keras_ese.evaluation.boundaries import compute_boundary_distances
from keras_ese.evaluation.matching import IouMatrix, Masks, compute_accuracy
from keras_ese.inference.channel_selection import read_sample_input
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import Predictor

# AP is computed over all detections with at least this score.
AP_MIN_SCORE = 0.01

_ACCURACY_IOUS = (0.5, 0.6, 0.7, 0.8, 0.9)
_VOC_IOUS = (0.5, 0.7)
_BOUNDARY_MATCH_IOU = 0.5


class Evaluator:
    """The predictions of a model on a dataset, from which the metrics are computed.

    The constructor runs the model. Classes are matched by name, and predictions of a class that
    the dataset does not have are discarded. See `evaluate` for the arguments and errors.

    Attributes:
        predictions: The predicted masks of each image, with the dataset's class indices.
        ground_truth: The annotated masks of each image.
    """

    def __init__(
        self, model: Predictor, dataset: Dataset, progress: ProgressWrapper = iter
    ) -> None:
        self._dataset = dataset
        self._min_score = model.info.min_score
        self.ground_truth = [
            Masks(sample.rles(), sample.labels, sample.crowd, np.ones(len(sample.labels)))
            for sample in dataset
        ]
        if all(masks.is_crowd.all() for masks in self.ground_truth):
            raise DataError(
                f"None of the {len(dataset)} images in `dataset` has a labeled object to evaluate "
                "against. Crowd regions are ignored."
            )
        label_map = _map_model_labels(model.info, dataset)
        self.predictions: list[Masks] = []
        self._confident_polygons: list[np.ndarray] = []
        inputs = prefetch_map(partial(read_sample_input, model.info.scaling), dataset)
        for pixels, _ in progress(inputs):
            # The channels are already selected, so the model's stored selection must not apply.
            instances = model.segment(
                pixels, min(AP_MIN_SCORE, self._min_score), channels=range(pixels.shape[2])
            )
            instances = instances[label_map[instances.labels] >= 0]
            is_crowd = np.zeros(len(instances), bool)
            self.predictions.append(
                Masks(instances.rles(), label_map[instances.labels], is_crowd, instances.scores)
            )
            # Rows are sorted by score, so these polygons keep their row indices.
            self._confident_polygons.append(instances.polygons[instances.scores >= self._min_score])

    @cached_property
    def iou_matrices(self) -> list[IouMatrix]:
        """The overlaps of the predictions with the ground truth, for each image."""
        return [
            IouMatrix.from_masks(predictions, ground_truth)
            for predictions, ground_truth in zip(self.predictions, self.ground_truth, strict=True)
        ]

    def compute_precisions(self, iou_type: IouType = "segm") -> np.ma.MaskedArray:
        """Compute COCO AP by IoU threshold and class, as `average_precision.compute_precisions`."""
        class_count = len(self._dataset.class_names)
        return compute_precisions(self.predictions, self.ground_truth, class_count, iou_type)

    def compute_voc_map(self, min_iou: float) -> float:
        """Compute the Pascal VOC mask mAP at the IoU threshold `min_iou`."""
        return compute_voc_map(self.predictions, self.ground_truth, self.iou_matrices, min_iou)

    def compute_boundary_metrics(self) -> dict[str, float]:
        """Summarize the boundary error of the true positives at IoU 0.5 and the model's threshold.

        Returns:
            The mean distance in pixels, and the fractions of the distances within 1 and 2 pixels.
            The dictionary is empty if there is no true positive.
        """
        distances_by_image = []
        for sample, polygons, matrix in zip(
            self._dataset, self._confident_polygons, self.iou_matrices, strict=True
        ):
            rows, columns = matrix.find_matches(self._min_score, _BOUNDARY_MATCH_IOU)
            pieces = list(compress(sample.pieces(), ~sample.crowd))
            distances_by_image.append(
                compute_boundary_distances(polygons[rows], [pieces[column] for column in columns])
            )
        distances = np.concatenate(distances_by_image)
        if not distances.size:
            return {}
        return {
            "mean_error_px": float(distances.mean()),
            "within_1_px": float((distances <= 1).mean()),
            "within_2_px": float((distances <= 2).mean()),
        }


def _map_model_labels(info: ModelInfo, dataset: Dataset) -> np.ndarray:
    """Return the dataset's index of each class of the model, or -1 if it has no such class."""
    model_labels = info.map_class_names(dataset.class_names)
    is_known = model_labels >= 0
    if not is_known.any():
        raise DataError(
            f"The model's classes ({', '.join(info.class_names)}) include none of the dataset's "
            f"({', '.join(dataset.class_names)}). Classes are matched by name."
        )
    label_map = np.full(len(info.class_names), -1)
    label_map[model_labels[is_known]] = np.flatnonzero(is_known)
    return label_map


def evaluate(model: Predictor, dataset: Dataset, progress: ProgressWrapper = iter) -> Report:
    """Run a model on a labeled dataset and compute its metrics.

    Predicted outlines are rasterized and compared with the ground-truth masks, including their
    holes and separate pieces. Crowd regions are ignored, and classes are matched by name.
    Every image of `dataset` is scored; `evaluate_model` excludes the training images of a run.

    Args:
        model: A `Segmenter`, or any other result of `load`.
        dataset: The images and their annotations.
        progress: A wrapper such as `tqdm.tqdm`, which is applied to the iterator of images.

    Returns:
        A dictionary that a notebook displays as a table. AP and accuracy range from 0 to 1.

        - `images`, `instances`: The size of the dataset.
        - `mask_ap`, `mask_ap50`, `mask_ap75`, `box_ap`, `mask_ap_per_class`: COCO AP.
        - `voc_map`: Pascal VOC mask mAP, by IoU threshold.
        - `min_score`: The model's score threshold, at which the remaining metrics are computed.
        - `accuracy_pooled`, `accuracy_mean_over_images`: TP / (TP + FP + FN), by IoU threshold.
        - `boundary`: The distance in pixels between matched outlines.

    Raises:
        DataError: If the dataset has no instance or none of the model's classes, or if an image
            cannot be read.

    Example:
        ```python
        dataset = keras_ese.Dataset.load("nuclei/", "test")
        metrics = keras_ese.evaluate(keras_ese.load("nuclei"), dataset)
        print(metrics["mask_ap"])
        ```
    """
    evaluator = Evaluator(model, dataset, progress)
    min_score = model.info.min_score
    mask_aps = evaluator.compute_precisions("segm")
    class_aps = zip(dataset.class_names, mask_aps.mean(axis=0).tolist(), strict=True)
    pooled_accuracies, mean_accuracies = {}, {}
    for iou in _ACCURACY_IOUS:
        pooled_accuracies[str(iou)], mean_accuracies[str(iou)] = compute_accuracy(
            evaluator.iou_matrices, min_score, iou
        )
    return Report(
        images=len(dataset),
        instances=sum(int((~sample.crowd).sum()) for sample in dataset),
        mask_ap=float(mask_aps.mean()),
        mask_ap50=float(mask_aps[0].mean()),
        mask_ap75=float(mask_aps[5].mean()),
        box_ap=float(evaluator.compute_precisions("bbox").mean()),
        voc_map={str(iou): evaluator.compute_voc_map(iou) for iou in _VOC_IOUS},
        boundary=evaluator.compute_boundary_metrics(),
        mask_ap_per_class={name: ap for name, ap in class_aps if ap is not None},
        min_score=min_score,
        accuracy_pooled=pooled_accuracies,
        accuracy_mean_over_images=mean_accuracies,
    )
