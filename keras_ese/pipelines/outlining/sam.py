"""Mask prediction for box prompts with SAM 2.1, in PyTorch."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_ese.common.extras import import_extra
from keras_ese.errors import ModelError

logger = logging.getLogger(__name__)

# SAM 2.1 was trained at 1,024 px. docs/boxes.md has the IoU and the CPU time of each size.
INPUT_SIZE = 512
_FEATURE_STRIDES = (4, 8, 16)
_BOX_BATCH_SIZE = 16
_PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_PIXEL_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class SamPredictor:
    """A SAM 2.1 model that runs on a CUDA GPU if there is one, and otherwise on the CPU.

    Args:
        model: A model name on the Hugging Face Hub, or a local directory.

    Raises:
        ModelError: If the `sam` extra is missing, or `model` cannot be loaded as SAM 2.1.
    """

    def __init__(self, model: str) -> None:
        self._torch = import_extra("torch", "sam")
        self._device = "cuda" if self._torch.cuda.is_available() else "cpu"
        self._network = _load_network(model).to(self._device, self._torch.float32)

    def predict_logits(self, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Predict the mask of the object in each box.

        Args:
            image: `(height, width, 3)` uint8 RGB pixels.
            boxes: `(box_count, 4)` left, top, right and bottom, in pixels of `image`.

        Returns:
            `(box_count, rows, columns)` logits, which are positive inside the object. Each map
            spans all of `image`, at a resolution of its own.
        """
        torch, (height, width) = self._torch, image.shape[:2]
        resized = Image.fromarray(image).resize((INPUT_SIZE,) * 2, Image.Resampling.BILINEAR)
        pixels = (np.asarray(resized, np.float32) / 255 - _PIXEL_MEAN) / _PIXEL_DEVIATION
        prompts = (boxes * INPUT_SIZE / (width, height, width, height)).astype(np.float32)
        with torch.inference_mode():
            inputs = torch.from_numpy(pixels).permute(2, 0, 1)[None].to(self._device)
            embeddings = self._network.get_image_embeddings(inputs)
            logits = [
                self._network(
                    image_embeddings=embeddings, input_boxes=batch[None], multimask_output=False
                ).pred_masks[0, :, 0]
                for batch in torch.from_numpy(prompts).to(self._device).split(_BOX_BATCH_SIZE)
            ]
            return torch.cat(logits).cpu().numpy()


def _load_network(model: str) -> Any:
    """Load the weights of `model` into a network for images of `INPUT_SIZE` pixels a side."""
    transformers = import_extra("transformers", "sam")
    logger.info("Loading %s.", model)
    # Checkpoints also have the weights of a video tracker, which transformers reports as unused.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        values, _ = transformers.Sam2Config.get_config_dict(model)
        if (model_type := values.get("model_type")) not in ("sam2", "sam2_video"):
            raise ModelError(
                f"{model} is not a SAM 2.1 model: expected a config.json whose `model_type` is "
                f"'sam2' or 'sam2_video'. Received: model_type={model_type!r}."
            )
        config = transformers.Sam2Config.from_dict(values)
        config.prompt_encoder_config.image_size = INPUT_SIZE
        config.vision_config.backbone_feature_sizes = [
            [INPUT_SIZE // stride] * 2 for stride in _FEATURE_STRIDES
        ]
        network, loading_info = transformers.Sam2Model.from_pretrained(
            model, config=config, output_loading_info=True
        )
    except ModelError:
        raise
    except Exception as error:  # The hub, HTTP and safetensors errors have no common base class.
        advice = (
            "The directory must contain a valid config.json and model.safetensors."
            if Path(model).is_dir()
            else "Check the name and the network connection, or pass a local directory that "
            "contains config.json and model.safetensors."
        )
        cause = str(error).partition("\n")[0]
        raise ModelError(f"Cannot load model={model!r}. {advice} Cause: {cause}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing_names := loading_info["missing_keys"]:
        raise ModelError(f"{model} lacks weights of SAM 2.1, such as {min(missing_names)}.")
    return network
