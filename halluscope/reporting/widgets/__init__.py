"""The explorer: notebook widgets that lead from an answer to an intervention on one latent."""

from halluscope.reporting.widgets.explorer import Explorer

__all__ = ["Explorer"]
