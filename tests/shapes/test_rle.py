import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from keras_ese.shapes.rle import decode_cropped_mask, encode_cropped_mask, encode_label_image

image_sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))
masks = arrays(bool, image_sizes)


def encode_with_pycocotools(mask):
    return coco_mask.encode(np.asfortranarray(mask, np.uint8))


@given(arrays(np.uint16, image_sizes, elements=st.sampled_from([0, 1, 7, 65535])))
def test_encode_label_image_matches_pycocotools(labels):
    expected = {
        object_id: encode_with_pycocotools(labels == object_id)
        for object_id in np.unique(labels)
        if object_id
    }
    assert dict(encode_label_image(labels)) == expected


@given(masks, st.integers(1, 30))
def test_cropped_mask_round_trip_preserves_rle(mask, repeat_count):
    mask = mask.repeat(repeat_count, axis=0)
    crop, (left, top) = decode_cropped_mask(encode_with_pycocotools(mask))
    assert crop.sum() == mask.sum()
    assert encode_cropped_mask(crop, left, top, *mask.shape) == encode_with_pycocotools(mask)


@given(masks, st.integers(-45, 45), st.integers(-45, 45))
def test_encode_cropped_mask_discards_pixels_outside_image(mask, left, top):
    canvas = np.zeros((140, 140), bool)
    canvas[50 + top :, 50 + left :][: mask.shape[0], : mask.shape[1]] = mask
    assert encode_cropped_mask(mask, left, top, 20, 30) == encode_with_pycocotools(
        canvas[50:70, 50:80]
    )
