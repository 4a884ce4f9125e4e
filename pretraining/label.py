"""Turn the boxes of each shard into model-labelled outlines with SAM 2.1, in PyTorch."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from transformers import Sam2Config, Sam2Model

from pretraining.contours import MASK_SIZE, POINT_COUNT, trace_outlines
from pretraining.shards import decode_images

# Half of SAM's native size, which is a quarter of the cost and still twice the shards' size.
INPUT_SIZE = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_sam(model_name: str) -> Sam2Model:
    """Load a SAM 2.1 model, configured for images of `INPUT_SIZE` pixels a side."""
    config = Sam2Config.from_pretrained(model_name)
    config.prompt_encoder_config.image_size = INPUT_SIZE
    config.vision_config.backbone_feature_sizes = [[INPUT_SIZE // s] * 2 for s in (4, 8, 16)]
    return Sam2Model.from_pretrained(model_name, config=config, dtype=torch.float32).to(DEVICE)


@torch.inference_mode()
@torch.autocast(DEVICE, torch.bfloat16)
def predict_masks(
    model: Sam2Model, images: np.ndarray, image_indices: np.ndarray, boxes: np.ndarray
) -> np.ndarray:
    """Predict the mask inside each box.

    Args:
        model: The result of `load_sam`.
        images: `(image_count, height, width, 3)` RGB bytes.
        image_indices: `(box_count,)`, the image of each box.
        boxes: `(box_count, 4)` corners, from 0 to 1.

    Returns:
        `(box_count, MASK_SIZE, MASK_SIZE)` Boolean masks. Each spans its box, and none is empty.
    """
    pixels = torch.from_numpy(images).to(DEVICE).permute(0, 3, 1, 2) / 255
    mean, deviation = pixels.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    pixels = (pixels - mean[:, None, None]) / deviation[:, None, None]
    pixels = functional.interpolate(pixels, (INPUT_SIZE, INPUT_SIZE), mode="bilinear")
    indices, corners = (torch.from_numpy(array).to(DEVICE) for array in (image_indices, boxes))
    logits = model(
        image_embeddings=[level[indices] for level in model.get_image_embeddings(pixels)],
        input_boxes=corners[:, None] * INPUT_SIZE,
        multimask_output=False,
    ).pred_masks[:, 0]
    steps = torch.linspace(0, 1, MASK_SIZE, device=DEVICE)
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
    grid = torch.lerp(corners[:, None, None, :2], corners[:, None, None, 2:], grid)
    logits = functional.grid_sample(
        logits.float(), 2 * grid - 1, padding_mode="border", align_corners=False
    )[:, 0]
    thresholds = (logits.mean((1, 2), keepdim=True) + logits.amax((1, 2), keepdim=True)) / 2
    return (logits >= thresholds.clamp(max=0) - 1e-3).cpu().numpy()


def label_shard(
    model: Sam2Model, shard_path: Path, executor: ProcessPoolExecutor, batch_size: int
) -> None:
    """Write `<shard>.npy`: `(images, instances, POINT_COUNT, 2)` outlines, from 0 to 1."""
    images = decode_images(shard_path)
    with np.load(shard_path) as shard:
        boxes, is_instance = shard["boxes"], shard["labels"] >= 0
    futures = []
    for start in range(0, len(images), batch_size):
        rows = slice(start, start + batch_size)
        if len(batch_boxes := boxes[rows][is_instance[rows]]):
            masks = predict_masks(model, images[rows], is_instance[rows].nonzero()[0], batch_boxes)
            futures.append(executor.submit(trace_outlines, masks, batch_boxes))
    outlines = np.zeros((*is_instance.shape, POINT_COUNT, 2), np.float16)
    outlines[is_instance] = np.concatenate([future.result() for future in futures])
    np.save(shard_path.with_suffix(".npy"), outlines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard_paths", type=Path, nargs="+")
    parser.add_argument("--model", default="facebook/sam2.1-hiera-tiny")
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()
    # The workers are forked before CUDA is initialized, and do not import PyTorch again.
    with ProcessPoolExecutor(4, get_context("fork")) as executor:
        executor.submit(int).result()
        model = load_sam(arguments.model)
        for shard_path in arguments.shard_paths:
            label_shard(model, shard_path, executor, arguments.batch_size)


if __name__ == "__main__":
    main()
