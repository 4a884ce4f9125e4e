import json

import cv2
import numpy as np
import pytest
from PIL import Image

import keras_ese as ese
from keras_ese.errors import ConfigError, DataError
from keras_ese.shapes.masks import decode_rles, rasterize_polygons
from keras_ese.training.auto_config import resolve_model_options
from keras_ese.training.batch_generator import BatchGenerator
from keras_ese.training.options import BatchOptions, ModelOptions


def make_generator(dataset, model_options=(), **batch_options):
    _, info = resolve_model_options(dataset, None, ModelOptions.from_dict(dict(model_options)))
    return BatchGenerator(dataset, info, "join", 4, BatchOptions.from_dict(batch_options))


def make_triangle_dataset(class_names):
    """Create a one-image dataset with a white, left-pointing triangle of class 0."""
    label_image = cv2.fillPoly(
        np.zeros((64, 64), np.uint8), [np.array([[20, 32], [44, 22], [44, 42]])], 1
    )
    return ese.Dataset.from_arrays([label_image * 255], [label_image], [{1: 0}], class_names)


def test_augmented_outlines_match_pixel_centroid_and_area():
    generator = make_generator(
        make_triangle_dataset(["door"]),
        {"scale": 1.3, "intensity": "fixed"},
        crop_size=160,
        color=0,
        paste=0,
        rotation=180,
    )
    images, targets = generator.generate_batch(3)
    for image, outlines, areas in zip(
        images[..., 0], targets["outlines"], targets["areas"], strict=True
    ):
        rows, columns = np.indices(image.shape) + 0.5
        moments = cv2.moments(outlines[0].T.copy())
        centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        assert np.average(columns, weights=image) == pytest.approx(centroid[0], abs=0.15)
        assert np.average(rows, weights=image) == pytest.approx(centroid[1], abs=0.15)
        assert image.sum() == pytest.approx(areas[0], rel=0.03)


@pytest.mark.parametrize(
    ("class_names", "options", "expects_flips"),
    [
        (["left_door", "right_door"], {}, True),
        (["port", "starboard"], {"flip_pairs": [("port", "starboard")]}, True),
        (["left_door", "roof"], {}, False),
        (["left_door", "right_door"], {"flip": False}, False),
    ],
)
def test_flip_keeps_labels_consistent_with_orientation(class_names, options, expects_flips):
    options |= {"batch_size": 32, "paste": 0, "color": 0, "artifacts": 0}
    generator = make_generator(make_triangle_dataset(class_names), {"scale": 1}, **options)
    _, targets = generator.generate_batch(0)
    x = targets["outlines"][:, 0, 0]
    points_right = x.mean(axis=1) < (x.min(axis=1) + x.max(axis=1)) / 2
    assert (targets["labels"][:, 0] == points_right).all()
    assert points_right.any() == expects_flips


def test_pasted_instances_match_pixels_and_do_not_overlap():
    model_options = {"scale": 1, "intensity": "fixed"}
    images, targets = make_generator(
        make_triangle_dataset(["door"]), model_options, color=0, paste=3
    ).generate_batch(0)
    counts = (targets["labels"] >= 0).sum(axis=1)
    assert counts.mean() > 3
    for image, outlines, count in zip(images[..., 0], targets["outlines"], counts, strict=True):
        masks = decode_rles(rasterize_polygons(outlines[:count].transpose(0, 2, 1), *image.shape))
        assert masks.sum(axis=0).max() == 1
        assert (masks.any(axis=0) != (image > 0.35)).sum() < 0.1 * masks.sum()


def test_generator_flip_with_unpaired_class_raises():
    with pytest.raises(ConfigError, match="would mislabel 'left_door'"):
        make_generator(make_triangle_dataset(["left_door"]), flip=True)


def test_dense_crop_keeps_every_instance():
    label_image = np.kron(np.arange(1, 1025).reshape(32, 32), np.pad(np.ones((4, 4), int), 2))
    dataset = ese.Dataset.from_arrays([np.uint8(label_image > 0) * 200], [label_image])
    _, targets = make_generator(dataset, {"scale": 1}, crop_size=256, augment=False).generate_batch(
        0
    )
    assert (targets["labels"] >= 0).sum(axis=1).tolist() == [1024] * 8


def test_crowd_annotations_become_ignore_mask(tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a.png")
    segmentations = [[[0, 0, 32, 0, 32, 64, 0, 64]], [[40, 8, 56, 8, 56, 24, 40, 24]]]
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 64}],
        "categories": [{"id": 7, "name": "thing"}],
        "annotations": [
            {
                "id": index,
                "image_id": 1,
                "category_id": 7,
                "segmentation": segmentation,
                "iscrowd": 1 - index,
            }
            for index, segmentation in enumerate(segmentations)
        ],
    }
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    dataset = ese.Dataset.load(tmp_path)
    _, targets = make_generator(dataset, {"scale": 1}, crop_size=64, augment=False).generate_batch(
        0
    )
    assert targets["boxes"][0].tolist() == [[40, 8, 56, 24]]
    assert targets["ignored"][0, :, :8].all()
    assert not targets["ignored"][0, :, 9:].any()


def test_generate_batch_depends_only_on_seed_and_index(scenes):
    generator, same_seed, other_seed = (make_generator(scenes, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(generator.generate_batch(5)[0], same_seed.generate_batch(5)[0])
    assert not np.array_equal(generator.generate_batch(5)[0], other_seed.generate_batch(5)[0])
    assert not np.array_equal(generator.generate_batch(5)[0], generator.generate_batch(6)[0])


def test_batch_options_misspelled_name_raises_with_suggestion(scenes):
    with pytest.raises(ConfigError, match="Did you mean 'batch_size'"):
        make_generator(scenes, batchsize=4)


def test_model_options_without_instances_raise():
    blank = np.zeros((8, 8), np.uint8)
    with pytest.raises(DataError, match="has a labelled object"):
        make_generator(ese.Dataset.from_arrays([blank], [blank]))


def test_ignore_label_becomes_ignore_mask():
    label_image = np.zeros((64, 64), np.int16)
    label_image[:, :32], label_image[8:24, 40:56] = -1, 1
    dataset = ese.Dataset.from_arrays([np.uint8(label_image > 0) * 255], [label_image])
    generator = make_generator(dataset, {"scale": 1}, crop_size=64, augment=False)
    _, targets = generator.generate_batch(0)
    assert targets["boxes"][0].tolist() == [[40, 8, 56, 24]]
    assert targets["ignored"][0, :, :8].all() and not targets["ignored"][0, :, 9:].any()


def test_tf_dataset_yields_consecutive_batches_in_successive_epochs():
    generator = make_generator(make_triangle_dataset(["door"]), batch_size=1, steps_per_epoch=2)
    dataset = generator.as_tf_dataset(first_epoch=3)
    batches = [*dataset, *dataset]
    assert len(batches) == 4
    for batch_index, (images, targets) in enumerate(batches, 6):
        expected_images, expected_targets = generator.generate_batch(batch_index)
        np.testing.assert_array_equal(images, expected_images)
        np.testing.assert_array_equal(targets["boxes"], expected_targets["boxes"])
