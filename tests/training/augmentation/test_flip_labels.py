from keras_ese.training.augmentation.flip_labels import compute_flipped_labels


def test_compute_flipped_labels_swaps_only_whole_words():
    names = ["frontLeftDoor", "frontRightDoor", "cleft", "bright", "LEFT ARM", "right arm", "left"]
    assert compute_flipped_labels(names, None).tolist() == [1, 0, 2, 3, 5, 4, -1]
