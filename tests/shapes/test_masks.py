from hypothesis import given
from hypothesis.extra.numpy import arrays
from scipy.ndimage import binary_fill_holes

from keras_ese.shapes.masks import decode_rles, rasterize_polygons, trace_mask


@given(arrays(bool, (7, 9)))
def test_trace_mask_outlines_rasterize_to_filled_mask(mask):
    outlines = trace_mask(mask)
    rasterized = decode_rles(rasterize_polygons(outlines, 7, 9)).any(axis=0) if outlines else False
    assert (rasterized == binary_fill_holes(mask)).all()
