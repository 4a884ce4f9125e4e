import cv2
import numpy as np

from pretraining.cpu.batches import TEACHER_STRIDE, Shard, generate_batch


def test_boxes_and_teacher_features_stay_aligned_with_pixels(tmp_path):
    image = np.zeros((256, 256, 3), np.uint8)
    image[64:192, :128] = 255
    jpeg = cv2.imencode(".jpg", image)[1].ravel()
    np.savez(
        tmp_path / "000.npz",
        jpeg_bytes=jpeg,
        jpeg_lengths=[len(jpeg)],
        aspect_ratios=[1.5],
        boxes=[[[0, 0.25, 0.5, 0.75]]],
        labels=[[0]],
    )
    features = cv2.resize(image[..., 0] / 255, (32, 32), interpolation=cv2.INTER_AREA)
    np.save(tmp_path / "000.features.npy", features[None, ..., None])
    batch = generate_batch([Shard(tmp_path / "000.npz")], 0, 16, 128)

    is_bright = batch.images.mean(axis=-1) > 0.45
    assert len(batch.targets.boxes) > 8
    for index, box in zip(batch.targets.image_indices, batch.targets.boxes, strict=True):
        x, y, width, height = cv2.boundingRect(np.uint8(is_bright[index]))
        np.testing.assert_allclose([x, y, x + width, y + height], box, atol=1.5)
    centers = slice(TEACHER_STRIDE // 2, None, TEACHER_STRIDE)
    is_equal = (batch.teacher_features[..., 0] > 0.5) == is_bright[:, centers, centers]
    assert is_equal.mean() > 0.97
