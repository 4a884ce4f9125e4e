"""Assignment by centrality, on circles."""

import numpy as np
import tensorflow as tf

from keras_ese.models.detectors.target_assignment import assign_cells


def test_assign_cells_gives_instance_of_any_size_its_most_central_cell(make_circle_targets):
    targets = make_circle_targets((22, 10, 9), (40.3, 33.1, 0.6))
    assignment = assign_cells(
        targets, stride=4, map_shape=tf.constant([1, 12, 16]), is_finest=True, is_coarsest=True
    )
    cell_indices, instance_indices, centralities = map(np.array, assignment)
    assert cell_indices[centralities == 1].tolist() == [2 * 16 + 5, 8 * 16 + 10]
    rows, columns = np.divmod(cell_indices[instance_indices == 0], 16)
    x, y = columns * 4 + 2, rows * 4 + 2
    np.testing.assert_allclose(
        centralities[instance_indices == 0], 1 - np.hypot(x - 22, y - 10) / 9, atol=0.02
    )
