"""The shared figure style. The Okabe-Ito palette is distinguishable under color blindness."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float
lazy from plotly import colors

type ColorScale = tuple[tuple[float, str], ...]

# Pixels. Exported at a width of 3.3 inches, the text measures 6.4 points.
WIDTH, FONT_SIZE, LINE_HEIGHT, PADDING, COLORBAR_WIDTH = 520, 14, 20, 10, 76
SANS_FONT = "Arial, Helvetica, Liberation Sans, sans-serif"
MONO_FONT = "Menlo, DejaVu Sans Mono, Consolas, Liberation Mono, monospace"
# The mean character width in pixels. The sans-serif value is that of the widest fallback, DejaVu Sans.
SANS_CHAR_WIDTH, MONO_CHAR_WIDTH = 7.6, 8.45

HALLUCINATED_COLOR, TRUTHFUL_COLOR = "#D55E00", "#0072B2"
BLACK, GRAY, GRID_COLOR, WARNING_COLOR = "#1A1A1A", "#6B6B6B", "#E6E6E6", "#B34700"
SERIES_COLORS = ("#E69F00", "#56B4E9", "#009E73", "#CC79A7", TRUTHFUL_COLOR, HALLUCINATED_COLOR, "#C9BC1F")
CLASS_STYLES = ((False, "truthful", TRUTHFUL_COLOR), (True, "hallucinated", HALLUCINATED_COLOR))
REFERENCE_LINE = {"color": GRAY, "width": 1, "dash": "dot"}

# Black text is legible over the full range of both sequential scales.
ORANGE_SCALE: ColorScale = ((0, "#FAFAFA"), (0.5, "#F9CFA8"), (1, "#E8731A"))
BLUE_SCALE: ColorScale = ((0, "#FAFAFA"), (1, "#3D9BD6"))
DIVERGING_SCALE: ColorScale = ((0, TRUTHFUL_COLOR), (0.5, "#F7F7F7"), (1, HALLUCINATED_COLOR))

_AXIS = {
    "automargin": False,
    "gridcolor": GRID_COLOR,
    "linecolor": GRAY,
    "zeroline": False,
    "tickfont": {"size": FONT_SIZE},
    "title": {"font": {"size": FONT_SIZE}, "standoff": 6},
}
TEMPLATE = {
    "layout": {
        "font": {"family": SANS_FONT, "size": FONT_SIZE, "color": BLACK},
        "paper_bgcolor": "white",  # Opaque, so that a dark notebook theme matches the exported figure.
        "plot_bgcolor": "white",
        "colorway": SERIES_COLORS,
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "bordercolor": GRAY, "font": {"color": BLACK}, "align": "left"},
        "modebar": {"remove": ["sendChartToCloud", "select", "lasso"]},
        "barmode": "overlay",
        "xaxis": _AXIS | {"showline": True},
        "yaxis": _AXIS,
    }
}


def sample_colors(fractions: Float[np.ndarray, " value"], scale: ColorScale) -> list[str]:
    """Return the color at each fraction of `scale`. Fractions are clipped to [0, 1]."""
    return colors.sample_colorscale([list(stop) for stop in scale], np.clip(fractions, 0, 1).tolist())


def get_sign_colors(values: Iterable[float]) -> list[str]:
    return [HALLUCINATED_COLOR if value > 0 else TRUTHFUL_COLOR for value in values]
