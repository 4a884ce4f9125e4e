"""Average precision (AP), by the COCO protocol and by the Pascal VOC protocol."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, Literal

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from keras_ese.data.sample import IGNORE_LABEL
from keras_ese.evaluation.matching import IouMatrix, Masks

type IouType = Literal["segm", "bbox"]

# The default of pycocotools, 100 per image, is too low for cells. Denser images raise the limit.
_DEFAULT_MAX_DETECTIONS = 1000


class _SparseCocoEval(COCOeval):
    """`COCOeval` with the same greedy matching, restricted to the pairs that overlap.

    The original visits every pair in Python, which is slow with hundreds of cells per image.
    """

    def evaluateImg(
        self, image_id: int, category_id: int, _area_range: Any, max_detections: int
    ) -> dict[str, np.ndarray] | None:
        key = (image_id, category_id)
        detections, annotations = self._dts[key], self._gts[key]
        if not detections and not annotations:
            return None
        scores = np.sort([detection["score"] for detection in detections])[::-1][:max_detections]
        is_crowd = np.array([annotation["iscrowd"] for annotation in annotations], bool)
        ious = np.reshape(self.ious[key], (len(scores), len(is_crowd)))
        thresholds = self.params.iouThrs
        rows, columns = np.nonzero((ious >= thresholds[0]) & ~is_crowd)
        # The priorities of pycocotools: highest score, then highest IoU, then last annotation.
        order = np.lexsort((-columns, -ious[rows, columns], rows))
        pairs = list(zip(rows[order].tolist(), columns[order].tolist(), strict=True))
        is_matched = np.zeros((len(thresholds), len(scores)), bool)
        for is_row_matched, threshold in zip(is_matched, thresholds, strict=True):
            matched_columns = set()
            for row, column in pairs:
                if is_row_matched[row] or column in matched_columns:
                    continue
                if ious[row, column] >= threshold:
                    is_row_matched[row] = True
                    matched_columns.add(column)
        is_in_crowd = ious[:, is_crowd].max(axis=1, initial=0) >= thresholds[:, None]
        return {
            "dtScores": scores,
            "dtMatches": is_matched,
            "dtIgnore": is_in_crowd & ~is_matched,
            "gtIgnore": is_crowd.astype(int),
        }


def compute_precisions(
    predictions: Sequence[Masks],
    ground_truth: Sequence[Masks],
    class_count: int,
    iou_type: IouType = "segm",
) -> np.ma.MaskedArray:
    """Compute COCO AP for each IoU threshold and class.

    Args:
        predictions: The predicted instances of each image.
        ground_truth: The annotated instances of the same images.
        class_count: The number of classes.
        iou_type: `"segm"` compares the masks, and `"bbox"` their bounding boxes.

    Returns:
        An array of shape `(10, class_count)`, with rows for IoU 0.50, 0.55, ..., 0.95. The columns
        of classes without ground truth are masked, so its mean is the COCO mAP.
    """
    max_instance_count = max(len(masks.rles) for masks in ground_truth)
    with redirect_stdout(io.StringIO()):
        evaluation = _SparseCocoEval(
            _build_coco(ground_truth, class_count), _build_coco(predictions, class_count), iou_type
        )
        evaluation.params.maxDets = [max(_DEFAULT_MAX_DETECTIONS, 2 * max_instance_count)]
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, np.inf]], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    return np.ma.masked_less(evaluation.eval["precision"][..., 0, 0], 0).mean(axis=1)


def compute_voc_map(
    predictions: Sequence[Masks],
    ground_truth: Sequence[Masks],
    iou_matrices: Sequence[IouMatrix],
    min_iou: float,
) -> float:
    """Compute the mask mAP of VOC 2012 (mAP^r): the mean area under the precision envelopes.

    A prediction is a true positive if the instance that it overlaps most is not matched to one with
    a higher score. Crowd regions are treated as VOC's "difficult" objects.

    Args:
        predictions: The predicted instances of each image.
        ground_truth: The annotated instances of the same images.
        iou_matrices: The overlaps of the two in each image.
        min_iou: The minimum IoU of a true positive.

    Returns:
        The mean AP of the classes that have ground truth, from 0 to 1.
    """
    tables = []
    for masks, matrix in zip(predictions, iou_matrices, strict=True):
        order = np.argsort(-matrix.scores, kind="stable")
        # The extra column defines the maximum for an image without ground truth.
        ious = np.pad(matrix.ious[order], [(0, 0), (0, 1)])
        candidate_rows = np.flatnonzero(ious.max(axis=1) >= min_iou)
        _, first_indices = np.unique(ious[candidate_rows].argmax(axis=1), return_index=True)
        is_true_positive = np.zeros(len(order), bool)
        is_true_positive[candidate_rows[first_indices]] = True
        is_counted = is_true_positive | (matrix.crowd_overlaps[order] < min_iou)
        table = np.column_stack([matrix.scores[order], masks.labels[order], is_true_positive])
        tables.append(table[is_counted])
    table = np.concatenate(tables)
    _, labels, true_positives = table[np.argsort(-table[:, 0], kind="stable")].T
    ground_truth_labels = np.concatenate([masks.labels[~masks.is_crowd] for masks in ground_truth])
    average_precisions = []
    for label, count in zip(*np.unique(ground_truth_labels, return_counts=True), strict=True):
        hits = true_positives[labels == label]
        precisions = hits.cumsum() / np.arange(1, len(hits) + 1)
        envelope = np.maximum.accumulate(precisions[::-1])[::-1]
        average_precisions.append(envelope @ hits / count)
    return float(np.mean(average_precisions))


def _build_coco(images: Sequence[Masks], class_count: int) -> COCO:
    """Build the index directly: `loadRes` rejects an empty list, and takes areas from boxes."""
    image_entries = []
    annotations: list[dict[str, object]] = []
    for image_id, masks in enumerate(images):
        height, width = masks.rles[0]["size"] if masks.rles else (0, 0)
        image_entries.append({"id": image_id, "height": height, "width": width})
        # pycocotools has crowd regions per class, so an ignore region is repeated for each class.
        rows = [
            (rle, class_index, is_crowd, score)
            for rle, label, is_crowd, score in zip(*masks, strict=True)
            for class_index in (range(class_count) if label == IGNORE_LABEL else [label])
        ]
        for rle, label, is_crowd, score in rows:
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools reads an id of 0 as "no match".
                    "image_id": image_id,
                    "category_id": int(label),
                    "segmentation": rle,
                    "bbox": coco_mask.toBbox(rle).tolist(),
                    "area": float(coco_mask.area(rle)),
                    "iscrowd": int(is_crowd),
                    "score": float(score),
                }
            )
    coco = COCO()
    coco.dataset = {
        "images": image_entries,
        "categories": [{"id": label} for label in range(class_count)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
