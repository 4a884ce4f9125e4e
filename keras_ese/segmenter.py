"""The public Keras model, which combines the network, detector, contour refinement and codec."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ese.common.validation import validate_format_version
from keras_ese.data import Dataset, Sample
from keras_ese.errors import ConfigError, ModelError
from keras_ese.imaging.decoding import ImageSource
from keras_ese.inference.channel_selection import read_model_input, read_sample_input
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import Predictor, create_auto_levels
from keras_ese.layers.conv import ConvUnit
from keras_ese.layers.snap import Snap
from keras_ese.models.backbones.hub import get_pretrained_layer_names
from keras_ese.models.detectors import DETECTORS
from keras_ese.models.inference_graph import TensorColumns, detect_instances, map_rows
from keras_ese.models.losses import normalize_by_global_count
from keras_ese.models.model_weights import PRETRAINED_PATHS, ModelWeights
from keras_ese.models.network import build_network, iterate_layers
from keras_ese.models.snap_loss import compute_snap_loss, jitter_outlines
from keras_ese.models.targets import InstanceTargets
from keras_ese.models.tracing import InferenceFunction, TracedInferenceFunction, freeze_weights
from keras_ese.models.weight_transfer import compute_kernel_digest, transfer_weights
from keras_ese.shapes.codec import Codec
from keras_ese.training.auto_config import resolve_model_options
from keras_ese.training.batch_generator import BatchGenerator
from keras_ese.training.optimizers import SCHEDULED_OPTIMIZER_NAME, create_default_optimizer
from keras_ese.training.options import BatchOptions, ModelOptions, ResolvedModelOptions
from keras_ese.training.precision import select_training_dtype
from keras_ese.training.schedule import LearningRateSchedule
from keras_ese.training.validation import MaskAP

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3

_MAX_CALIBRATION_IMAGES = 64


@keras.saving.register_keras_serializable("keras_ese")
class Segmenter(keras.Model, Predictor):
    """An instance segmentation model that predicts each instance's outline as a polygon.

    Create one with `Segmenter.for_dataset`, or load one with `keras_ese.load`.

    Args:
        network: The model from `build_network`, which maps normalized images to feature maps.
        info: The classes, codec, input scaling and thresholds.
        options: The options that `network` was built with.
        **kwargs: Arguments of `keras.Model`.

    Example:
        ```python
        train, val = ese.Dataset.load("leaves/").split(0.1)
        model = ese.Segmenter.for_dataset(train)
        model.fit(model.batches(train), epochs=30, callbacks=[ese.MaskAP(val)])
        instances = model.segment("leaf.jpg")
        model.save("leaves.keras")
        ```
    """

    def __init__(
        self, network: keras.Model, info: ModelInfo, options: ResolvedModelOptions, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.autocast = False
        self.supports_jit = False  # The instance count varies, and XLA requires static shapes.
        # The names and order of the layer attributes determine weight paths in `.keras` files.
        self.network = network
        if not DETECTORS[options.detector].requires_detection_limit:
            info = replace(info, max_detections=None)
        self.info = info
        self.options = options
        self.detector = DETECTORS[options.detector](
            info.codec,
            len(info.class_names),
            options.strides,
            options.width,
            options.anchors or (),
            options.shape_loss,
            dtype="float32",
            name="detector",
        )
        self.snap = None
        if options.snap_steps:
            self.snap = Snap(options.field_stride, options.snap_steps, dtype="float32", name="snap")
            self.snap.build((None, self.detector.feature_width))
        self.built = True
        self._traced_function = TracedInferenceFunction(self._detect_instances, info.scaling)
        self._untrained_digest: str | None = None  # See `export`.

    @classmethod
    def for_dataset(
        cls,
        dataset: Dataset,
        codec: Codec | None = None,
        *,
        start_from: Segmenter | None = None,
        **options: Any,
    ) -> Segmenter:
        """Create a compiled model, with unspecified options derived from the dataset.

        Args:
            dataset: The training data, which defines the classes.
            codec: The shape codec. Defaults to the codec of `start_from`, or else to
                eigencontours fitted to the dataset's outlines.
            start_from: A model to fine-tune, which is not modified. It supplies the initial
                weights, in place of the pretrained ones, and the defaults of `backbone` and
                `width`. Its classes may differ.
            **options: Fields of `ModelOptions`, such as `backbone="yolo_v8_xs"` or
                `long_side=512`.

        Returns:
            A model that is ready for `fit`. Its `options` attribute has the resolved options.

        Raises:
            ConfigError: If an option is unknown, is invalid or conflicts with another.
            DataError: If `dataset` has no instances.
            ModelError: If `start_from` is not a `Segmenter`, or the backbone cannot be loaded.

        Example:
            ```python
            model = ese.Segmenter.for_dataset(train, start_from=ese.load("nuclei"))
            ```
        """
        requested_options = ModelOptions.from_dict(options)
        if start_from is not None:
            if not isinstance(start_from, Segmenter):
                raise ModelError(
                    "`start_from` must be a Segmenter loaded from a .keras file or a preset, not "
                    f"an export. Received an object of type {type(start_from).__name__}."
                )
            requested_options = requested_options.with_defaults(
                backbone=start_from.options.backbone, width=start_from.options.width
            )
            codec = codec or start_from.codec
            if requested_options.backbone in PRETRAINED_PATHS:
                requested_options = requested_options.model_copy(update={"pretrained": False})
        resolved, info = resolve_model_options(dataset, codec, requested_options)
        logger.info("Model: %s\n%r", resolved, info.codec)
        network = build_network(
            resolved.backbone,
            resolved.channels,
            DETECTORS[resolved.detector],
            resolved.strides,
            resolved.width,
            resolved.head_depth,
            resolved.field_stride if resolved.snap_steps else None,
            bool(resolved.pretrained),
        )
        model = cls(network, info, resolved)
        if start_from is not None:
            transfer_weights(ModelWeights.from_model(start_from), model)
        elif resolved.pretrained and resolved.backbone in PRETRAINED_PATHS:
            transfer_weights(ModelWeights.read_file(PRETRAINED_PATHS[resolved.backbone]), model)
        model._untrained_digest = compute_kernel_digest(model)
        model.compile()
        return model

    @property
    def codec(self) -> Codec:
        """The codec that converts between outlines and coefficients."""
        return self.info.codec

    def list_weighted_layers(self) -> list[keras.Layer]:
        """Return the layers of the network, the detector and the refinement that have weights."""
        layers = [*iterate_layers(self.network), *self.detector.get_head_layers(), self.snap]
        return [layer for layer in layers if layer is not None and layer.weights]

    def batches(self, dataset: Dataset, **options: Any) -> tf.data.Dataset:
        """Create batches of augmented crops and their targets, for `fit`.

        Args:
            dataset: The images and annotations to sample from.
            **options: Fields of `BatchOptions`, such as `batch_size=16` or `augment=False`.

        Returns:
            A dataset of `(images, targets)` pairs. One iteration over it is one epoch.

        Raises:
            ConfigError: If an option is unknown or invalid.
        """
        return self.create_batch_generator(dataset, BatchOptions.from_dict(options)).as_tf_dataset()

    def create_batch_generator(self, dataset: Dataset, options: BatchOptions) -> BatchGenerator:
        """Create the generator that `batches` wraps, for this model's codec and input scaling."""
        return BatchGenerator(
            dataset, self.info, self.options.pieces, self.detector.strides[0], options
        )

    def compile(self, optimizer: Any = None, **kwargs: Any) -> None:
        """Configure the model for training. The losses are built in.

        Args:
            optimizer: A Keras optimizer. Defaults to the one that `options.optimizer` names,
                to which `fit` adds a learning rate schedule.
            **kwargs: Arguments of `keras.Model.compile`.
        """
        for layer in iterate_layers(self.network):
            if isinstance(layer, ConvUnit):
                layer.training_dtype = select_training_dtype()
        optimizer = optimizer or create_default_optimizer(
            self.options, get_pretrained_layer_names(self.network)
        )
        super().compile(optimizer, **kwargs)
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def fit(
        self, x: Any = None, *args: Any, callbacks: Sequence[Any] | None = None, **kwargs: Any
    ) -> keras.callbacks.History:
        """Train the model with `keras.Model.fit`.

        With the default optimizer, and no learning rate scheduler in `callbacks`, the learning
        rate warms up and then decays until the last epoch.

        Args:
            x: The result of `batches`, or a `Dataset` to batch with the default options.
            *args: Arguments of `keras.Model.fit`.
            callbacks: Keras callbacks, such as `MaskAP`.
            **kwargs: Arguments of `keras.Model.fit`. `validation_data` may be a `Dataset`, which
                is batched without augmentation.

        Returns:
            The training history.

        Raises:
            ModelError: If the loss is not finite under the default schedule.
        """
        if not self.compiled:
            self.compile()
        if isinstance(x, Dataset):
            x = self.batches(x)
        if isinstance(kwargs.get("validation_data"), Dataset):
            kwargs["validation_data"] = self.batches(kwargs["validation_data"], augment=False)
        # MaskAP runs first, so that its metrics are in the logs of callbacks that monitor them.
        callbacks = sorted(callbacks or (), key=lambda callback: not isinstance(callback, MaskAP))
        optimizer: Any = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        scheduler_types = (LearningRateSchedule, keras.callbacks.LearningRateScheduler)
        has_scheduler = any(isinstance(callback, scheduler_types) for callback in callbacks)
        if optimizer.name == SCHEDULED_OPTIMIZER_NAME and not has_scheduler:
            callbacks.append(LearningRateSchedule(self.options))
        kwargs.setdefault("shuffle", False)
        return super().fit(x, *args, callbacks=callbacks, **kwargs)

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        """Compute the feature maps of normalized `(batch, height, width, channels)` images."""
        return self.network(images, training=training)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> tf.Tensor:
        """Compute the sum of the detector's loss and the contour refinement loss.

        Args:
            x: A batch of images from `batches`.
            y: The batch's targets.
            y_pred: The feature maps that `call` returns for `x`.
            sample_weight: Ignored.
            training: Whether to jitter the outlines before refining them.
        """
        targets = InstanceTargets.from_padded_batch(y)
        detector_output = self.detector.compute_loss(y_pred, targets, y["ignored"])
        if self.snap is None:
            return detector_output.loss
        instance_count = tf.size(targets.labels)
        candidates, instance_indices = detector_output.sample_one_per_instance(instance_count)
        outlines = candidates.decode_outlines(self.codec)
        if training:
            outlines = jitter_outlines(outlines, candidates.boxes[:, 2:] - candidates.boxes[:, :2])
        matched = targets.gather(instance_indices)
        field = y_pred[self.snap.field_name]
        image_extent = tf.cast(tf.gather(tf.shape(x), [2, 1]), tf.float32)
        snap_output = self.snap(
            candidates.features, outlines, field, image_extent, matched.image_indices
        )
        snap_total = compute_snap_loss(snap_output, matched, self.snap.stride)
        snap_loss = normalize_by_global_count(snap_total, instance_count, tf.shape(x)[0])
        return detector_output.loss + snap_loss

    def _detect_instances(
        self, pixels: tf.Tensor, min_score: tf.Tensor, levels: tf.Tensor
    ) -> TensorColumns:
        return detect_instances(
            self.network, self.detector, self.snap, self.info, pixels, min_score, levels
        )

    def run(
        self, pixels: np.ndarray, min_score: float, levels: np.ndarray
    ) -> dict[str, np.ndarray]:
        return self._traced_function(pixels, min_score, levels)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """Segment a batch of images with `keras.Model.predict`, at the threshold `info.min_score`.

        Args:
            x: `(batch, height, width, channels)` images, neither resized nor normalized.
            *args: Arguments of `keras.Model.predict`.
            **kwargs: Arguments of `keras.Model.predict`.

        Returns:
            The columns of `Instances`, zero-padded to `(batch, max(num_detections), ...)`, and
            `"num_detections"` of shape `(batch,)`.
        """
        # Retrace, because `info.min_score` is a graph constant and `MaskAP` may have changed it.
        self.predict_function = None
        columns = super().predict(x, *args, **kwargs)
        counts = columns.pop("num_detections")
        is_valid = np.arange(counts.max(initial=0)) < counts[:, None]
        padded_columns = {}
        for name, column in columns.items():
            padded_columns[name] = np.zeros(is_valid.shape + column.shape[1:], column.dtype)
            padded_columns[name][is_valid] = column
        return padded_columns | {"num_detections": counts}

    def predict_step(self, data: Any) -> TensorColumns:
        """Return a batch's instances without padding, so that Keras can concatenate batches."""
        images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        scaling = self.info.scaling
        if scaling.source_channels and images.shape[3] > max(scaling.source_channels):
            images = tf.gather(images, scaling.source_channels, axis=3)
        min_score, levels = map(tf.constant, (self.info.min_score, create_auto_levels(scaling)))
        return map_rows(lambda pixels: self._detect_instances(pixels, min_score, levels), images)

    def freeze_inference_function(self) -> InferenceFunction:
        """Return the inference function with the current weights as constants, for export."""
        return freeze_weights(self._detect_instances, self)

    def export(
        self,
        filepath: str | Path,
        format: str = "savedmodel",
        *,
        int8: Dataset | Sequence[ImageSource] | None = None,
    ) -> Path:
        """Export the model, with its preprocessing and outline decoding, as a new version.

        Args:
            filepath: The export's base directory, which holds the numbered versions.
            format: `"savedmodel"`, `"openvino"` or `"onnx"`. Only the `peaks` detector supports
                the last two.
            int8: Representative images with which to calibrate 8-bit quantization. Requires
                `format="openvino"`. At most 64 evenly spaced images are used.

        Returns:
            The directory of the new version.

        Raises:
            ConfigError: If `format` is unknown, or `int8` is empty or used with another format.
            ModelError: If the model has never been trained, the detector does not support
                `format`, or `filepath` cannot hold a version in this format.

        Example:
            ```python
            model.export("exports/leaves", "openvino", int8=train)
            ```
        """
        from keras_ese.export.exporter import export_model

        if format in ("openvino", "onnx") and not self.detector.is_portable:
            raise ModelError(
                f"A model with detector={self.options.detector!r} exports only as a savedmodel. "
                f"Received: format={format!r}."
            )
        export_options = {}
        if int8 is not None:
            if format != "openvino":
                raise ConfigError(
                    f"`int8` requires the openvino format. Received: format={format!r}."
                )
            if not len(int8):
                raise ConfigError("`int8` must have at least one calibration image, but is empty.")
            export_options["int8"] = [
                read_sample_input(self.info.scaling, source).pixels
                if isinstance(source, Sample)
                else read_model_input(self.info.scaling, source).pixels
                for source in int8[:: 1 + len(int8) // _MAX_CALIBRATION_IMAGES]
            ]
        if self._untrained_digest == compute_kernel_digest(self):
            raise ModelError(
                "The model has never been trained: its weights are those that `for_dataset` "
                f"initialized. Call `fit` before `export`. Nothing was written to {filepath}."
            )
        return export_model(
            self.freeze_inference_function(), self.info, Path(filepath), format, **export_options
        )

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "format_version": FORMAT_VERSION,
            "network": keras.saving.serialize_keras_object(self.network),
            "info": self.info.get_config(),
            "options": self.options.model_dump(mode="json"),
            "untrained_digest": self._untrained_digest,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Segmenter:
        validate_format_version("The model", config["format_version"], FORMAT_VERSION, ModelError)
        model = cls(
            keras.saving.deserialize_keras_object(config["network"]),
            ModelInfo.from_config(config["info"]),
            ResolvedModelOptions.from_dict(config["options"]),
            name=config["name"],
        )
        model._untrained_digest = config.get("untrained_digest")
        return model
