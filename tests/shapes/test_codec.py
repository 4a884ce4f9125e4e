import json

import numpy as np
import pytest

import keras_ese as ese
from keras_ese.errors import ConfigError, DataError
from keras_ese.shapes import bases
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.signatures import compute_ray_directions

SIGNATURES_AND_BASES = [
    (s, b) for s in ("outline", "radial", "box_radial") for b in ("eigen", "chebyshev")
]


@pytest.mark.parametrize(("signature", "basis"), SIGNATURES_AND_BASES)
def test_codec_round_trip_preserves_circle(signature, basis):
    circle = 20 * compute_ray_directions(200) + (50, 70)
    codec = ese.Codec.fit([circle], basis, 24, signature=signature)
    points = codec.decode(*codec.encode([circle]))[0]
    np.testing.assert_allclose(np.hypot(*(points - (50, 70)).T), 20, atol=0.05)


@pytest.mark.parametrize(("signature", "basis"), SIGNATURES_AND_BASES)
def test_encode_is_invariant_to_translation_scale_and_point_order(scenes, signature, basis):
    shapes = scenes.outlines()
    codec = ese.Codec.fit(shapes, basis, 16, signature=signature, center="centroid")
    transformed_shapes = [np.roll(shape[::-1], 5, axis=0) * 3 + (7, -2) for shape in shapes]
    original, transformed = codec.encode(shapes), codec.encode(transformed_shapes)
    np.testing.assert_allclose(transformed.coefficients, original.coefficients, atol=0.05)
    np.testing.assert_allclose(transformed.scales, 3 * original.scales, rtol=1e-5)


def test_codec_json_round_trip_preserves_equality(scenes):
    codec = ese.Codec.fit(scenes)
    assert ese.Codec.from_config(json.loads(json.dumps(codec.get_config()))) == codec
    assert ese.Codec.fit(scenes[:3]) != codec


def test_encode_empty_list_returns_zero_rows(scenes):
    assert ese.Codec.fit(scenes).encode([]).coefficients.shape == (0, 32)


def test_codec_fit_rejects_empty_shapes():
    with pytest.raises(DataError, match="there are none"):
        ese.Codec.fit([])


def test_codec_fit_unknown_basis_suggests_closest_name(scenes):
    with pytest.raises(ConfigError, match="Did you mean 'chebyshev'"):
        ese.Codec.fit(scenes, basis="chebychev")


def test_codec_fit_rejects_more_coefficients_than_points(scenes):
    with pytest.raises(ConfigError, match="1 to 16 coefficients"):
        ese.Codec.fit(scenes, "chebyshev", 17, num_points=16)


@pytest.fixture
def flower():
    """A three-lobed polygon whose radius is a constant plus the third harmonic."""
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    return (20 + 5 * np.sin(3 * angles))[:, None] * compute_ray_directions(360)


def test_fourier_basis_reconstructs_third_harmonic(flower):
    codec = ese.Codec.fit([flower], "fourier", 7, center="centroid", num_points=360)
    np.testing.assert_allclose(codec.decode(*codec.encode([flower]))[0], flower, atol=0.01)


def test_sample_basis_reconstructs_sampled_points(flower):
    codec = ese.Codec.fit([flower], "samples", 36, center="centroid")
    np.testing.assert_allclose(codec.decode(*codec.encode([flower]))[0], flower[::10], atol=0.01)


def test_polynomial_and_chebyshev_bases_span_same_space(flower):
    codecs = [ese.Codec.fit([flower], basis, 6) for basis in ("polynomial", "chebyshev")]
    np.testing.assert_allclose(
        *(codec.decode(*codec.encode([flower])) for codec in codecs), atol=0.01
    )


def test_box_basis_reconstructs_bounding_box(flower):
    codec = ese.Codec.fit([flower], "box")
    decoded = Polygons.from_arrays(codec.decode(*codec.encode([flower])))
    np.testing.assert_allclose(decoded.compute_areas(), np.ptp(flower, axis=0).prod(), rtol=1e-4)


def test_eigen_basis_without_mean_matches_svd_of_radii(scenes):
    codec = ese.Codec.fit(scenes, "eigen", 4, signature="radial", subtract_mean=False)
    radii = np.linalg.norm(codec.compute_signatures(scenes.outlines())[2], axis=2)
    rows = (codec.basis * compute_ray_directions(codec.num_points)).sum(axis=2)
    assert not codec.mean.any()
    np.testing.assert_allclose(np.abs(rows @ np.linalg.svd(radii)[2][:4].T), np.eye(4), atol=0.01)


def test_codec_fit_with_matrix_infers_signature(scenes):
    custom = ese.Codec.fit(scenes, bases.build_fourier_basis(9, 48))
    builtin = ese.Codec.fit(scenes, "fourier", 9)
    assert (custom, custom.basis_name) == (builtin, "custom")
    assert ese.Codec.fit(scenes, np.ones((3, 8, 2))).signature == "outline"


def test_codec_fit_rejects_matrix_of_wrong_rank(scenes):
    with pytest.raises(ConfigError, match=r"\(coefficients, points, 2\).*this is \(3, 8\)"):
        ese.Codec.fit(scenes, np.ones((3, 8)), signature="outline")
