"""Plotly figures and HTML from tables and arrays. Figures are returned, never shown."""

from halluscope.plots.analyses import plot_attribution, plot_evaluation_comparison, plot_intervention
from halluscope.plots.answers import activations, answer, attention, by_layer, lookback, pattern, waterfall
from halluscope.plots.canvas import Figure
from halluscope.plots.cards import render_answer, render_facts, render_latent, render_ranking, render_view
from halluscope.plots.export import save
from halluscope.plots.latents import latent, plot_causal_scatter, plot_replication, ranking, volcano
from halluscope.plots.metrics import breakdown, calibration, comparison, mistakes, precision_recall, roc
from halluscope.plots.probes import heads, layers, plot_layer_sweep, sphere, training, truth_direction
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
