"""Validated options of codecs, models and batches."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
)

from keras_ese.common.validation import validate_choice
from keras_ese.errors import ConfigError

DEFAULT_BACKBONE = "yolo_v8_slim"
MAX_DETECTIONS_LIMIT = 20_000

# Field types that `ModelOptions` and `ResolvedModelOptions` share.
_Channels = Annotated[int, Field(ge=1, le=128)]  # OpenCV, which augments crops, supports no more.
_Intensity = Literal["fixed", "stretch", "robust"]
_Strides = Annotated[tuple[Literal[4, 8, 16, 32, 64, 128], ...], Field(min_length=1)]
_FieldStride = Literal[2, 4, 8]
_SnapSteps = Annotated[int, Field(ge=0, le=16)]
_Width = Annotated[int, Field(ge=16, le=512)]
_MaxDetections = Annotated[int, Field(ge=1, le=MAX_DETECTIONS_LIMIT)]
_HeadDepth = Annotated[int, Field(ge=0, le=8)]
_ShapeLoss = Literal["points", "coefficients", "polar_iou"]


class Options(BaseModel):
    """The base class of immutable option sets that are validated on construction."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Create options from a mapping of names to values.

        Raises:
            ConfigError: If a value is invalid, or if a name is unknown. The message suggests the
                closest known name.
        """
        for name in values:
            validate_choice("setting", name, cls.model_fields)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            name = str(details["loc"][0])
            received = f" is {values[name]!r}" if name in values else ""
            raise ConfigError(f"Setting {name}{received}: {details['msg']}.") from None

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which `defaults` replace the options that are `None`, unvalidated."""
        updates = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.model_copy(update=updates)


class CodecOptions(Options):
    """The keyword arguments of `Codec.fit`, which documents them."""

    basis: str = "eigen"
    signature: str | None = None
    num_coefficients: int = Field(32, ge=1, le=1024)
    num_points: int | None = Field(None, ge=4, le=1024)
    center: str = "inner"
    subtract_mean: bool = True


class ModelOptions(Options):
    """The keyword arguments of `Segmenter.for_dataset`. `None` selects a value from the data.

    Lengths in network pixels refer to the image after resizing by `long_side` or `scale`.

    Attributes:
        backbone: A built-in backbone's name, or the URI or directory of a keras-hub preset.
        pretrained: Whether to start from pretrained weights. The default is true if the backbone
            has any.
        detector: The detection head.
        long_side: Resize each image so that its longer side has this many pixels.
        scale: Resize each image by this factor. Mutually exclusive with `long_side`.
        channels: The network's input channel count. Grayscale and RGB are converted as needed.
        intensity: `"fixed"` divides by the maximum of the bit depth. `"stretch"` maps each
            image's 1st and 99.9th percentiles to 0 and 1. `"robust"` maps the background to 0 and
            the brightest objects to 1, and ignores artifacts.
        per_channel: Whether to normalize each channel separately, as different stains require.
        strides: The strides of the pyramid levels that the detector reads, in ascending order.
        field_stride: The stride of the feature map for contour refinement (snapping).
        snap_steps: The number of contour refinement iterations. 0 disables refinement.
        width: The channel count of the head.
        max_detections: The detections per 512 x 512 network pixels that one pass returns, for
            detectors other than `peaks`. `segment` tiles an image that has more objects.
        head_depth: The depth of the convolutional head.
        anchors: Anchor widths and heights in network pixels: the same number for each stride,
            in the order of `strides`. Only anchor-based detectors use them.
        shape_loss: The loss on the shape outputs. `"polar_iou"` requires the radial signature.
        pieces: How to treat an instance with several connected components: `"join"` bridges
            them, `"split"` makes each an instance, `"largest"` keeps one, and `"dilate"` encloses
            them all.
        optimizer: The optimizer that `compile` creates by default.
        learning_rate: The peak learning rate.
        weight_decay: The weight decay coefficient.
    """

    backbone: str | None = None
    pretrained: bool | None = None
    detector: Literal["peaks", "yolo", "retinanet", "faster_rcnn", "polarmask"] = "peaks"
    long_side: int | None = Field(None, ge=32, le=4096)
    scale: float | None = Field(None, ge=1 / 64, le=8)
    channels: _Channels | None = None
    intensity: _Intensity | None = None
    per_channel: bool | None = None
    strides: _Strides | None = None
    field_stride: _FieldStride | None = None
    snap_steps: _SnapSteps | None = None
    width: _Width | None = None
    max_detections: _MaxDetections | None = None
    head_depth: _HeadDepth | None = None
    anchors: tuple[tuple[PositiveFloat, PositiveFloat], ...] | None = None
    shape_loss: _ShapeLoss | None = None
    pieces: Literal["join", "split", "largest", "dilate"] = "join"
    optimizer: Literal["muon", "sgd"] = "muon"
    learning_rate: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class ResolvedModelOptions(ModelOptions):
    """The options of a built model: `ModelOptions` with all defaults set, serialized identically.

    One of `long_side` and `scale` remains `None`, as does `anchors` for an anchor-free detector.
    """

    backbone: str
    channels: _Channels
    intensity: _Intensity
    per_channel: bool = False
    strides: _Strides
    field_stride: _FieldStride
    snap_steps: _SnapSteps
    width: _Width
    max_detections: _MaxDetections | None
    head_depth: _HeadDepth
    shape_loss: _ShapeLoss
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat


class BatchOptions(Options):
    """The keyword arguments of `Segmenter.batches`. `None` selects a value from the data.

    Attributes:
        batch_size: The number of crops in a batch.
        crop_size: The height and width of a crop in network pixels, a multiple of 32.
        steps_per_epoch: The number of batches in an epoch.
        augment: Whether to augment. If `False`, every epoch has the same unaugmented crops.
        flip: Whether to apply random horizontal flips.
        flip_pairs: Pairs of class names that a flip swaps. Names that differ only in "left" and
            "right" are paired automatically.
        rotation: The maximum rotation, in degrees.
        zoom: The maximum factor of random rescaling.
        color: The strength of brightness, color and noise augmentation. 0 disables it.
        paste: The number of instances from other images to paste into a crop that has free space.
        artifacts: The fraction of crops that may get a scale bar, a defective line, dust or a
            margin, which the model learns to ignore.
        seed: The seed of the random number generator.
    """

    batch_size: int = Field(8, ge=1, le=4096)
    crop_size: int | None = Field(None, ge=32, le=4096, multiple_of=32)
    steps_per_epoch: int | None = Field(None, ge=1)
    augment: bool = True
    flip: bool | None = None
    flip_pairs: tuple[tuple[str, str], ...] | None = None
    rotation: float | None = Field(None, ge=0, le=180)
    zoom: float | None = Field(None, ge=1, le=4)
    color: float = Field(1.0, ge=0, le=2)
    paste: int | None = Field(None, ge=0, le=16)
    artifacts: float | None = Field(None, ge=0, le=1)
    seed: int = Field(0, ge=0)
