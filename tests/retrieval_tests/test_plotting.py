"""Tests of the plots of search results."""

import numpy as np
import pytest
from PIL import Image

from retrieval import plot_matches


def test_plot_matches_draws_each_match_on_its_own_image(index, square, bracket, tmp_path):
    pixels = np.zeros((900, 1200, 3), np.uint8)
    pixels[400:410, 700:710] = (255, 0, 0)
    Image.fromarray(pixels).save(tmp_path / "red.png")
    index.add([square + np.array([700, 400])], tmp_path / "red.png")
    index.add([bracket], "no such file")
    grid = plot_matches(square, index.search(square))
    is_red = (grid[..., 0] > 180) & (grid[..., 1] < 70)
    red_fractions = [tile.mean() for tile in np.hsplit(is_red[3:163], 3)]
    query, match_with_image, match_without_image = red_fractions
    assert query == match_without_image == 0
    assert match_with_image == pytest.approx(0.45, abs=0.05)
