"""Convert between keras-ese models and the files that `pretraining.train` reads and writes."""

import json
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import typer

import keras_ese as ese
from keras_ese.inference.model_info import InputScaling, ModelInfo
from keras_ese.models.detectors.peaks import Peaks, compute_coefficient_gains
from keras_ese.models.model_weights import OBJECTNESS_CLASS, ModelWeights
from keras_ese.models.network import build_network
from keras_ese.training.options import ResolvedModelOptions
from pretraining import settings

_COEFFICIENT_COUNT, _LONG_SIDE = 48, 320

app = typer.Typer(help=__doc__, add_completion=False)


def build_model(
    backbone: str, info: ModelInfo, snap_steps: int = settings.SNAP_STEP_COUNT
) -> ese.Segmenter:
    """Build an untrained model with the architecture that the defaults choose for photos."""
    options = ResolvedModelOptions.from_dict(
        {
            "backbone": backbone,
            "long_side": _LONG_SIDE,
            "channels": 3,
            "intensity": "fixed",
            "strides": settings.STRIDES,
            "field_stride": settings.FIELD_STRIDE,
            "snap_steps": snap_steps,
            "width": settings.STUDENTS[backbone].width,
            "max_detections": info.max_detections,
            "head_depth": 1,
            "shape_loss": "points",
            "learning_rate": 8e-3,
            "weight_decay": 0.05,
        }
    )
    field_stride = options.field_stride if snap_steps else None
    network = build_network(backbone, 3, Peaks, options.strides, options.width, 1, field_stride)
    return ese.Segmenter(network, info, options)


def get_variables(model: ese.Segmenter) -> dict[str, keras.Variable]:
    """Return every variable of `model`, keyed `<layer name>/<variable name>`."""
    layers = model.list_weighted_layers()
    return {f"{layer.name}/{weight.name}": weight for layer in layers for weight in layer.weights}


def add_objectness_class(info: ModelInfo) -> ModelInfo:
    """Append the class that stands for any object."""
    class_names, category_ids = (*info.class_names, OBJECTNESS_CLASS), (*info.category_ids, -1)
    return replace(info, class_names=class_names, category_ids=category_ids)


def write_student(backbone: str, info: ModelInfo, input_directory: Path) -> None:
    """Write a model's graph, its initial weights and its shape decoder, for `Student`."""
    model = build_model(backbone, add_objectness_class(info))
    (input_directory / f"{backbone}.json").write_text(json.dumps(model.network.get_config()))
    weights = {name: np.float16(value.numpy()) for name, value in get_variables(model).items()}
    np.savez(input_directory / f"{backbone}.npz", allow_pickle=False, **weights)
    codec = info.codec
    np.savez(
        input_directory / "shape_basis.npz",
        mean=codec.mean + np.tensordot(model.detector.circle_coefficients, codec.basis, 1),
        basis=codec.basis * compute_coefficient_gains(codec)[:, None, None],
    )


def load_student(backbone: str, info: ModelInfo, weights_path: Path) -> ese.Segmenter:
    """Build a model with the weights that `Student.save_weights` wrote."""
    model = build_model(backbone, add_objectness_class(info))
    with np.load(weights_path) as weights:
        for name, variable in get_variables(model).items():
            variable.assign(weights[name].astype(np.float32))
    return model


@app.command("prepare")
def prepare_inputs(annotations_path: Path, input_directory: Path) -> None:
    """Write the students and the teacher. The codec is fitted to the polygons of a COCO file."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file, save_file

    dataset = ese.Dataset.load(annotations_path)
    outlines = dataset.outlines()
    codec = ese.Codec.fit(
        outlines + [outline * (-1, 1) for outline in outlines],
        num_coefficients=_COEFFICIENT_COUNT,
        num_points=settings.SIGNATURE_POINT_COUNT,
    )
    # Shards number the classes in the order of their category ids.
    classes = sorted(zip(dataset.category_ids, dataset.class_names, strict=True))
    category_ids, class_names = zip(*classes, strict=True)
    info = ModelInfo(class_names, category_ids, codec, InputScaling(_LONG_SIDE))
    input_directory.mkdir(parents=True, exist_ok=True)
    (input_directory / "info.json").write_text(json.dumps(info.get_config()))
    keras.utils.set_random_seed(0)
    for backbone in settings.STUDENTS:
        write_student(backbone, info, input_directory)
    teacher = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    teacher = {name: value.astype(np.float16) for name, value in teacher.items()}
    save_file(teacher, input_directory / "teacher.safetensors")


@app.command("assemble")
def assemble_models(input_directory: Path, weights_directory: Path, output_directory: Path) -> None:
    """Convert each file that `pretraining.train` wrote to the format that the package includes."""
    info = ModelInfo.from_config(json.loads((input_directory / "info.json").read_text()))
    for path in weights_directory.glob("*.npz"):
        model = load_student(path.stem, info, path)
        ModelWeights.from_model(model).write_file(output_directory / path.name)


if __name__ == "__main__":
    app()
