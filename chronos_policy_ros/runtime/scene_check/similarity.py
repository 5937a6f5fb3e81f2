"""Image similarity metrics that tolerate lighting changes and small camera shifts.

The layout metric identifies a fixed camera best. A moving camera has a different layout at every
start, and is identified by its patches and colours. Bundles store thresholds in these metrics, so
changing one requires a new name for the file that holds them.
"""

from itertools import product

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from chronos_policy_ros.array_types import Array, Bools, Floats
from chronos_policy_ros.runtime.scene_check.reference import SimilarityScores

_SIDE = 32
_MAX_SHIFT = 2
"""The layout's search range in each direction, in thumbnail pixels: 6% of the image."""
_PATCH_SIDE = 12
# Added to a brightness before dividing by it, so that the noise of a dark frame stays small.
_DARK_OFFSET = 12.0
# Edge strength saturates at about this contrast.
_LAYOUT_CONTRAST, _PATCH_CONTRAST = 0.08, 0.15
# Bins of log red over green, log blue over green, and log brightness.
_BINS = np.array([24, 24, 17])
_BIN_WIDTHS = np.array([0.1, 0.1, 0.2])
_BIN_STARTS = np.array([-1.2, -1.2, np.log(_DARK_OFFSET)])
_MAX_LIGHTING_SHIFT = 2
"""The largest histogram shift, in bins, that is attributed to lighting."""
_OVERALL_WEIGHTS = (0.15, 0.55, 0.3)
"""The weights of the layout, patch and colour scores."""


def make_thumbnail(frame: Array) -> Floats:
    """Return the input of all metrics. It is square, so that any two cameras can be compared."""
    return cv2.resize(frame, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)


class ReferenceDescriptors:
    """The precomputed descriptors of one camera's reference frames."""

    def __init__(self, frames: Array) -> None:
        thumbnails = [make_thumbnail(frame) for frame in frames]
        self._layouts = np.array([compute_layout(image) for image in thumbnails])
        patches = np.concatenate([_extract_patches(image, 2) for image in thumbnails])
        self._patches = _normalize(patches)
        self._histograms = np.array([_compute_histogram(image).ravel() for image in thumbnails])

    def correlate_layouts(self, image: Floats) -> Floats:
        """Return each reference's correlation with the thumbnail `image` at the best shift."""
        edges = _compute_edges(image, _LAYOUT_CONTRAST)
        side = len(edges) - 2 * _MAX_SHIFT
        shifts = product(range(2 * _MAX_SHIFT + 1), repeat=2)
        shifted = np.array([edges[y : y + side, x : x + side].ravel() for y, x in shifts])
        best: Floats = (_normalize(shifted) @ self._layouts.T).max(axis=0)
        return best

    def compute_similarity(self, image: Floats, mask: Bools | None = None) -> SimilarityScores:
        """Score the thumbnail `image` against the references in `mask`, by default all."""
        if mask is None:
            mask = np.ones(len(self._layouts), bool)
        patches = _extract_patches(image, 3)
        correlations = _normalize(patches) @ self._patches.T
        matches = correlations.reshape(len(patches), len(mask), -1).max(axis=2)
        # A blank patch carries no information, so patches are weighted by edge strength.
        weights = (patches**2).sum(axis=1) + 1e-6
        colours = _shift_histogram(_compute_histogram(image)) @ self._histograms.T
        scores = (
            float(self.correlate_layouts(image)[mask].max()),
            float(np.average(matches[:, mask].max(axis=1), weights=weights)),
            float(colours[:, mask].max()),
        )
        middle = _SIDE // 2
        halves = image[:middle], image[middle:], image[:, :middle], image[:, middle:]
        overall = float(np.dot(scores, _OVERALL_WEIGHTS))
        return SimilarityScores(
            compute_detail(image), min(compute_detail(half) for half in halves), *scores, overall
        )


def compute_layout(image: Floats) -> Floats:
    """Return a thumbnail's edges as a unit vector."""
    edges = _compute_edges(image, _LAYOUT_CONTRAST)
    return _normalize(edges[_MAX_SHIFT:-_MAX_SHIFT, _MAX_SHIFT:-_MAX_SHIFT].ravel())


def _normalize(vectors: Floats) -> Floats:
    unit: Floats = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)
    return unit


def compute_detail(image: Floats) -> float:
    """Return band-pass contrast, coarser than sensor noise and finer than a hand's shading."""
    band = cv2.GaussianBlur(image, (0, 0), 0.7) - cv2.GaussianBlur(image, (0, 0), 1.5)
    return float(np.sqrt(np.mean(band**2)) / (image.mean() + _DARK_OFFSET))


def _compute_edges(image: Floats, contrast: float) -> Floats:
    """Return each channel's x and y gradients, normalized so that no bright object dominates."""
    smoothed = cv2.GaussianBlur(image / (image.mean(axis=(0, 1)) + _DARK_OFFSET), (0, 0), 1)
    gradient_x = smoothed[1:-1, 2:] - smoothed[1:-1, :-2]
    gradient_y = smoothed[2:, 1:-1] - smoothed[:-2, 1:-1]
    gradients = np.concatenate([gradient_x, gradient_y], axis=2)
    edges: Floats = gradients / np.sqrt((gradients**2).mean(axis=2, keepdims=True) + contrast**2)
    return edges


def _extract_patches(image: Floats, stride: int) -> Floats:
    """Return the edges in overlapping square patches, one patch per row."""
    edges = _compute_edges(image, _PATCH_CONTRAST)
    patches = sliding_window_view(edges, (_PATCH_SIDE, _PATCH_SIDE), axis=(0, 1))
    patches = patches[::stride, ::stride, :, ::2, ::2]
    return patches.reshape(len(patches) ** 2, -1)


def _compute_histogram(image: Floats) -> Floats:
    """Return a smoothed histogram's square root, so that a dot product gives the overlap."""
    red, green, blue = np.log(image.reshape(-1, 3) + _DARK_OFFSET).T
    colours = np.stack([red - green, blue - green, (red + green + blue) / 3], axis=1)
    bins = ((colours - _BIN_STARTS) / _BIN_WIDTHS).round().clip(0, _BINS - 1).astype(int)
    shape = _BINS.tolist()
    counts = np.bincount(np.ravel_multi_index(tuple(bins.T), shape), minlength=_BINS.prod())
    smoothed = cv2.GaussianBlur(counts.reshape(shape).astype(np.float32), (0, 0), 0.6)
    smoothed = cv2.GaussianBlur(smoothed.reshape(-1, _BINS[2]), (7, 1), 1)
    roots: Floats = np.sqrt(smoothed / smoothed.sum()).reshape(shape)
    return roots


def _shift_histogram(histogram: Floats) -> Floats:
    """Return the histogram under each tolerated lighting change, one per row."""
    shifted = sliding_window_view(np.pad(histogram, _MAX_LIGHTING_SHIFT), histogram.shape)
    red_shifts, blue_shifts = np.indices(shifted.shape[:2])
    return shifted[abs(red_shifts - blue_shifts) <= _MAX_LIGHTING_SHIFT].reshape(-1, histogram.size)
