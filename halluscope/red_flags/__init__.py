"""The public `Ranking` and `Latent` objects, which combine statistics, causal tests and figures."""

from halluscope.red_flags.latent import Latent
from halluscope.red_flags.ranking import Direction, Ranking, match_latents, rank_latents

__all__ = ["Direction", "Latent", "Ranking", "match_latents", "rank_latents"]
