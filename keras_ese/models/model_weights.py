"""A model's weights by layer name, and the pretrained weights that the package includes."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_ese.inference.model_info import ModelInfo

if TYPE_CHECKING:
    from keras_ese.segmenter import Segmenter

# By backbone name. `pretraining/` has the recipe.
PRETRAINED_PATHS = {path.stem: path for path in (Path(__file__).parent / "weights").glob("*.npz")}
# The name of a class-agnostic score, which initializes the classes that a model does not have.
OBJECTNESS_CLASS = "__objectness__"


class ModelWeights(NamedTuple):
    """Weights that can initialize a model of another architecture, without building their own.

    Attributes:
        layers: The arrays of each layer of the network, the detector and the refinement.
        info: The classes, codec and channel count that the weights were trained for.
        detector: The `detector` option.
        anchors_per_cell: The number of anchors, which is 0 for an anchor-free detector.
    """

    layers: dict[str, list[np.ndarray]]
    info: ModelInfo
    detector: str = "peaks"
    anchors_per_cell: int = 0

    @classmethod
    def from_model(cls, model: Segmenter) -> ModelWeights:
        """Copy the weights of `model`."""
        layers = {layer.name: layer.get_weights() for layer in model.list_weighted_layers()}
        return cls(layers, model.info, model.options.detector, model.detector.anchors_per_cell)

    @classmethod
    def read_file(cls, path: Path) -> ModelWeights:
        """Read a file that `write_file` wrote."""
        arrays = dict(np.load(path))
        info = ModelInfo.from_config(json.loads(arrays.pop("info").item()))
        layers = defaultdict(list)
        for key, array in arrays.items():
            layers[key.rpartition("/")[0]].append(array.astype(np.float32))
        return cls(dict(layers), info)

    def write_file(self, path: Path) -> None:
        """Write the weights of a `peaks` model, with matrices in float16 to halve the size."""
        arrays: dict[str, Any] = {
            f"{name}/{index}": array.astype(np.float16 if array.ndim > 1 else np.float32)
            for name, layer_arrays in self.layers.items()
            for index, array in enumerate(layer_arrays)
        }
        np.savez_compressed(path, info=json.dumps(self.info.get_config()), **arrays)
