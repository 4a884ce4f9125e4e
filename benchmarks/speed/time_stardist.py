"""Time StarDist (grid 2, 32 rays) with its post-processing. Runs in the peers' environment.

Its network runs with random weights. Suppression then gets the maps that a perfect network would
give for the image's labels, which `<image>.npy` holds. No label image is drawn.
"""

import hashlib
from pathlib import Path

import cv2
import numpy as np
from csbdeep.utils import normalize
from stardist import edt_prob, star_dist
from stardist.geometry import dist_to_coord
from stardist.models import Config2D, StarDist2D
from stardist.nms import non_maximum_suppression
from worker import Prepare, run_worker

GRID, RAYS = (2, 2), 32


def load_model(directory: str) -> Prepare:
    model = StarDist2D(Config2D(n_rays=RAYS, grid=GRID), basedir=None)
    label_paths = {
        hashlib.sha256(path.with_suffix(".png").read_bytes()).digest(): path
        for path in Path(directory).glob("*.npy")
    }

    def prepare_call(encoded_image: bytes, count: int):
        ids = np.load(label_paths[hashlib.sha256(encoded_image).digest()])
        scores, rays = edt_prob(ids)[::2, ::2], star_dist(ids, RAYS, grid=GRID)

        def run_inference() -> int:
            pixels = cv2.imdecode(np.frombuffer(encoded_image, np.uint8), cv2.IMREAD_GRAYSCALE)
            model.predict(normalize(pixels, 1, 99.8), show_tile_progress=False)
            points, _, distances = non_maximum_suppression(
                rays, scores, GRID, prob_thresh=0.5, nms_thresh=0.4
            )
            return len(dist_to_coord(distances, points))

        return run_inference

    return prepare_call


if __name__ == "__main__":
    run_worker(load_model)
