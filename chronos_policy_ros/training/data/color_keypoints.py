"""Keypoint labels for the image encoder: the centroid of the moving objects of each hue.

Actions barely constrain a small object's position, since the arm's state predicts most of them.
These labels need no annotation. They are computed before augmentation, so the encoder learns to
find the objects under other lighting, among distractors and with a shifted camera.
"""

import cv2
import numpy as np

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.training.data.dataset import TrainingDataset

_MEDIAN_IMAGE_COUNT = 256
_FOREGROUND_THRESHOLD = 20
"""A pixel is foreground if a channel differs from the background by more than this."""
_GREY_CHROMA = 20
"""Up to this chroma a pixel has no hue."""
_MIN_WEIGHT = 200.0
"""About three saturated pixels. A hue with less weight counts as absent."""


def estimate_background(dataset: TrainingDataset, camera: str) -> Array:
    """Return the per-pixel median of evenly spaced images."""
    indices = np.linspace(
        0, len(dataset.get_times(camera)[0]) - 1, _MEDIAN_IMAGE_COUNT, dtype=np.int64
    )
    background: Array = np.median(dataset.load_images(camera, indices), axis=0).astype(np.uint8)
    return background


def compute_keypoint_labels(image: Array, background: Array, hue_bin_count: int) -> Floats:
    """Return [hue_bin_count, 3]: each hue's centroid x and y in -2 to 2, and 1 if it is present."""
    rows, columns = np.nonzero(cv2.absdiff(image, background).max(axis=2) > _FOREGROUND_THRESHOLD)
    hue, saturation, value = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)[rows, columns].T / 255
    # At an object's edge the chroma grows with how much of the pixel it covers.
    chroma = np.maximum(255 * saturation * value - _GREY_CHROMA, 0)
    offsets = hue * hue_bin_count - np.arange(hue_bin_count)[:, None]
    bin_distance = np.abs((offsets + hue_bin_count / 2) % hue_bin_count - hue_bin_count / 2)
    weights = np.maximum(1 - bin_distance, 0) * chroma
    total = weights.sum(axis=1, keepdims=True)
    coordinates = 4 * (np.stack([columns, rows], axis=1) + 0.5) / image.shape[1::-1] - 2
    centroids = weights @ coordinates / np.maximum(total, _MIN_WEIGHT)
    labels: Floats = np.hstack([centroids, total >= _MIN_WEIGHT]).astype(np.float32)
    return labels
