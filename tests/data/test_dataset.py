from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_ese.data import Dataset
from keras_ese.errors import ConfigError, DataError

LABEL_IMAGE = np.array([[0, 5, 0, 5], [2, 0, 0, 0]])


def make_dataset(count):
    images = [np.full((2, 4), index) for index in range(count)]
    return Dataset.from_arrays(images, [LABEL_IMAGE] * count)


def get_image_ids(dataset):
    return [sample.image_id for sample in dataset]


def test_from_arrays_with_classes_keeps_instances_and_pixels(describe_instances):
    dataset = Dataset.from_arrays([LABEL_IMAGE], [LABEL_IMAGE], [{2: 1, 5: 0}], ["leaf", "stem"])
    assert describe_instances(dataset) == [("stem", 0, 1, 1, 2, 1), ("leaf", 1, 0, 4, 1, 2)]
    assert [len(dataset.outlines(mode)) for mode in ("join", "split")] == [2, 3]
    assert np.array_equal(dataset[0].image()[..., 0], LABEL_IMAGE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([LABEL_IMAGE], []), "1 images, 0 label images"),
        (([LABEL_IMAGE], [LABEL_IMAGE.T]), "the labels are for 2 x 4"),
        (([LABEL_IMAGE], [LABEL_IMAGE / 3]), "whole numbers"),
        (([LABEL_IMAGE], [LABEL_IMAGE], [{2: 0}]), "object 5 needs a class"),
    ],
)
def test_from_arrays_invalid_arguments_raises(arguments, message):
    with pytest.raises(DataError, match=message):
        Dataset.from_arrays(*arguments)


@given(st.integers(2, 30), st.floats(0.01, 0.99), st.integers(0, 9))
def test_split_any_fraction_gives_partition_of_requested_size(count, fraction, seed):
    dataset = make_dataset(count)
    train, val = dataset.split(fraction, seed)
    assert (
        sorted(get_image_ids(train) + get_image_ids(val)) == get_image_ids(dataset)
        and len(train)
        and len(val)
    )
    assert abs(len(val) - fraction * count) < 1
    assert get_image_ids(dataset.split(fraction, seed)[1]) == get_image_ids(val)


def test_split_fixed_seed_matches_recorded_result():
    assert [get_image_ids(make_dataset(10).split(0.2, seed)[1]) for seed in (0, 1)] == [
        [3, 9],
        [3, 10],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_split_with_groups_or_augmented_copies_keeps_each_in_one_set(seed):
    dataset = make_dataset(20)
    copies = [
        replace(sample, path=Path(f"{sample.image_id % 5}_jpg.rf.{sample.image_id}.jpg"))
        for sample in dataset
    ]
    for train, val in (
        dataset.split(0.2, seed, group=lambda sample: sample.image_id % 5),
        replace(dataset, samples=copies).split(0.2, seed),
    ):
        train_groups = {image_id % 5 for image_id in get_image_ids(train)}
        val_groups = {image_id % 5 for image_id in get_image_ids(val)}
        assert len(val) == 4 and not train_groups & val_groups


@pytest.mark.parametrize("as_files", [False, True])
def test_split_keeps_identical_copies_in_one_set(as_files, tmp_path):
    samples = [replace(sample) for sample in make_dataset(4) for _ in range(3)]
    if as_files:  # The files have one size, and differ only in their last byte.
        for index, sample in enumerate(samples):
            path = tmp_path / f"{index}.tif"
            path.write_bytes(bytes(20_000) + bytes([sample.image_id]))
            samples[index] = replace(sample, path=path, content=None)
    for seed in range(5):
        train, val = replace(make_dataset(4), samples=samples).split(0.25, seed)
        assert len(val) == 3 and not set(get_image_ids(train)) & set(get_image_ids(val))


def test_split_single_image_raises():
    with pytest.raises(DataError, match="2 or more images"):
        make_dataset(1).split(0.5)


def test_split_fraction_out_of_range_raises():
    with pytest.raises(ConfigError, match="between 0 and 1"):
        make_dataset(4).split(20)


def test_load_empty_directory_raises(tmp_path):
    with pytest.raises(DataError, match="found no labels"):
        Dataset.load(tmp_path)


def test_load_misspelled_format_suggests_nearest(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'labelme'"):
        Dataset.load(tmp_path, format="lableme")


def test_plot_five_samples_draws_two_rows_of_four_columns():
    # Each thumbnail is 256 x 128 pixels, followed by a gap of 4.
    assert make_dataset(5).plot().size == (4 * 260, 2 * 132)


def test_getitem_slice_list_or_negative_index_selects_samples():
    dataset = make_dataset(4)
    assert (get_image_ids(dataset[1::2]), get_image_ids(dataset[[3, 0]]), dataset[-1].image_id) == (
        [2, 4],
        [4, 1],
        4,
    )
