"""The public `Ranking` and `Latent` objects, which combine statistics, causal tests and figures."""

from halluscope.red_flags.descriptions import describe_latents
from halluscope.red_flags.latent import Latent
from halluscope.red_flags.ranking import Direction, Ranking, match_latents, rank_latents

__all__ = ["Direction", "Latent", "Ranking", "describe_latents", "match_latents", "rank_latents"]
