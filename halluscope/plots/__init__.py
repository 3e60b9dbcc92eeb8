"""Plotly figures and HTML from tables and arrays. Figures are returned, never shown."""

from halluscope.plots.answers import activations, answer, attention, by_layer, lookback, pattern, waterfall
from halluscope.plots.canvas import Figure
from halluscope.plots.cards import render_answer, render_facts, render_latent, render_ranking, render_view
from halluscope.plots.causal import plot_attribution, plot_causal_scatter, plot_intervention, plot_replication
from halluscope.plots.comparisons import plot_evaluation_comparison, plot_layer_sweep
from halluscope.plots.export import save
from halluscope.plots.latents import latent, ranking, volcano
from halluscope.plots.metrics import breakdown, calibration, comparison, mistakes, precision_recall, roc
from halluscope.plots.probes import heads, layers, sphere, training, truth_direction
from halluscope.plots.results import TableResult
from halluscope.plots.text import Labels

__all__ = [
    "Figure",
    "Labels",
    "TableResult",
    "activations",
    "answer",
    "attention",
    "breakdown",
    "by_layer",
    "calibration",
    "comparison",
    "heads",
    "latent",
    "layers",
    "lookback",
    "mistakes",
    "pattern",
    "plot_attribution",
    "plot_causal_scatter",
    "plot_evaluation_comparison",
    "plot_intervention",
    "plot_layer_sweep",
    "plot_replication",
    "precision_recall",
    "ranking",
    "render_answer",
    "render_facts",
    "render_latent",
    "render_ranking",
    "render_view",
    "roc",
    "save",
    "sphere",
    "training",
    "truth_direction",
    "volcano",
    "waterfall",
]
