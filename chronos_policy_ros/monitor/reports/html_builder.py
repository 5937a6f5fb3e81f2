"""Rendering of self-contained HTML pages. Templates escape every value that they insert."""

import base64
import io
from typing import Any

import cv2
import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from chronos_policy_ros.array_types import Array

_LOADER = PackageLoader("chronos_policy_ros", "monitor/templates")
_TEMPLATES = Environment(loader=_LOADER, autoescape=True, undefined=StrictUndefined)
_LEFT, _RIGHT = 0.14, 0.99
"""The horizontal extent of a time axis. It matches the margins of `.strip` in page.html."""
matplotlib.rcParams.update(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
)


def render_page(template: str, title: str, **context: Any) -> str:
    return _TEMPLATES.get_template(template).render(title=title, **context).lstrip()


def create_time_plots(row_count: int, row_inches: float) -> tuple[Figure, list[Any]]:
    """Create stacked plots whose shared time axis aligns with a strip of images above them."""
    height = 0.75 + row_count * row_inches
    margins = {"left": _LEFT, "right": _RIGHT, "top": 1 - 0.3 / height, "bottom": 0.45 / height}
    figure = Figure((10, height), dpi=110)
    plots = figure.subplots(row_count, 1, sharex=True, squeeze=False, gridspec_kw=margins)
    return figure, list(plots.ravel())


def create_plots(
    rows: int, columns: int, height: float, **options: Any
) -> tuple[Figure, list[Any]]:
    figure = Figure((10, height), dpi=130, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).ravel())


def encode_image(rgb: Array) -> str:
    """Return `rgb` [H, W, 3] as a base64 PNG."""
    png = cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1]
    return base64.b64encode(png.tobytes()).decode()


def encode_figure(figure: Figure) -> str:
    """Return `figure` as a base64 PNG."""
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return base64.b64encode(png.getvalue()).decode()
