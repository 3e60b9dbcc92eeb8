"""Export of figures and pages to files."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
lazy import kaleido

from halluscope.errors import InputError
from halluscope.plots.canvas import Figure
from halluscope.plots.style import WIDTH, sample_colors
from halluscope.progress import show_activity

_DPI = {"pdf": 96, "svg": 96, "png": 300}  # Vector formats are measured in CSS pixels.
_MAX_VECTOR_CELLS = 12_000


@show_activity("Exporting")
def save(figure: Figure, path: str | Path, *, inches: float = 3.3) -> Path:
    """Export a figure and return its path. Requires the `export` extra, and Chrome or Chromium.

    Args:
        figure: The figure to export.
        path: The output file. Its suffix selects the format: .pdf, .svg or .png (300 dpi).
        inches: The output width.
    """
    file_format = Path(path).suffix.lower()[1:]
    if file_format not in _DPI:
        raise InputError(f"path must end in .pdf, .svg or .png, got {str(path)!r}.")
    if not inches > 0:
        raise InputError(f"inches must be positive, got {inches}.")
    if find_spec("kaleido") is None:
        raise InputError("Exporting a figure requires Kaleido: pip install 'halluscope[export]'.")
    width, height = figure.layout.width or WIDTH, figure.layout.height or WIDTH
    scale = inches * _DPI[file_format] / width
    options = {"format": file_format, "width": width, "height": height, "scale": scale}
    figure = figure if file_format == "png" else vectorize_heatmaps(figure)
    try:
        # Kaleido would otherwise download MathJax.
        image = kaleido.calc_fig_sync(figure, opts=options, kopts={"mathjax": False})
    except kaleido.errors.ChromeNotFoundError as error:
        raise InputError("Exporting requires Chrome or Chromium. Run `plotly_get_chrome`.") from error
    return write_file(path, image)


def vectorize_heatmaps(figure: Figure) -> Figure:
    """Return a copy with heatmap cells as rectangles. Plotly embeds a bitmap, which some PDF viewers blur."""
    figure = type(figure)(figure)
    for trace in list(figure.select_traces({"type": "heatmap", "meta": "cells"})):
        values = np.asarray(trace.z)
        if values.size <= _MAX_VECTOR_CELLS:
            rows, columns = np.indices(values.shape).reshape(2, -1)
            fractions = (np.nan_to_num(values.ravel()) - trace.zmin) / (trace.zmax - trace.zmin)
            colors = sample_colors(fractions, trace.colorscale)
            heights = np.full(values.size, 0.94 if trace.ygap else 1)
            marker = {"color": colors, "line": {"width": 0.3, "color": colors}}  # The outline covers gaps.
            options = {"xaxis": trace.xaxis, "yaxis": trace.yaxis, "showlegend": False}
            figure.add_bar(x=columns, y=heights, base=rows - 0.5, width=1, marker=marker, **options)
            trace.visible = False
    return figure


def write_file(path: str | Path, content: bytes) -> Path:
    """Write `content`, creating the parent directories, and return the path."""
    path = Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    return path
