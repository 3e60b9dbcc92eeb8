"""Loading, training, encoding and ranking of sparse dictionaries. The only importer of SAE-Lens."""

from halluscope.sae.dictionary import Dictionary
from halluscope.sae.loading import load_dictionaries, load_sae, pretrained_releases

__all__ = ["Dictionary", "load_dictionaries", "load_sae", "pretrained_releases"]
