"""Trains a dictionary and a detector for one model, and writes them with a model card.

    python examples/pretraining/pretrain.py --data DIR --work DIR --out DIR [--model NAME] [--scale 4]

`--data` has the public data sets that docs/pretraining.md lists. Every stage keeps its result in `--work`,
so the same command resumes after a stop. Processes with different `--sources` can extract in parallel.
"""

import argparse
from pathlib import Path

import assembly
import corpus
import heads
import labels
import latents
import pandas as pd
import torch
from activations import TokenSet, create_signals, extract_shards

import halluscope as hs
from halluscope.model import DEFAULT_MODEL
from halluscope.model.hooks import HOOK_NAMES
from halluscope.sae import load_dictionaries

# The maximum row count of each source at scale 1. For "own answers" it counts questions.
ROW_COUNTS = {
    "facts": 1000,
    "documents": 500,
    "summedits": 2600,
    "statements": 2640,
    "pairs": 5040,
    "own answers": 960,
    "counterfact": 2400,
    "edited passages": 720,
    "dolly": 4560,
    "ragtruth": 1920,
}


class Recipe:
    def __init__(self, options):
        self.options, self.work = options, options.work
        self.model = hs.HookedModel(options.model, batch_tokens=options.batch_tokens)
        depth = self.model.n_layers
        self.layers = options.layers or sorted({depth * percent // 100 for percent in (45, 55, 65)})
        self.signals = create_signals(self.layers)

    def extract_source(self, source):
        directory, data = self.work / source, self.options.data
        if not (path := directory / "rows.parquet").exists():
            count = int(dict(self.options.rows).get(source, self.options.scale * ROW_COUNTS[source]))
            count -= count % 2  # Whole pairs.
            if source == "own answers":
                rows = corpus.build_own_rows(self.model, count, data)
            else:
                rows = corpus.build_written_rows(source, count, data)
            if source == "counterfact":
                rows["is_known"] = corpus.find_known_facts(self.model, rows)
            directory.mkdir(parents=True, exist_ok=True)
            rows.to_parquet(path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        extract_shards(self.model, pd.read_parquet(path), self.signals, directory)

    def run_stage(self, name, compute):
        """Return the stored result of a stage, which is computed if there is none."""
        if not (path := self.work / f"{name}-{self.options.seed}.pt").exists():
            torch.save(compute(), path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        return torch.load(path, self.model.device)

    def train_dictionary(self, tokens):
        """Return the dictionary, its readout weights and the readout's out-of-fold scores."""
        options, model = self.options, self.model
        layer = self.layers[-1] if options.dictionary_layer is None else options.dictionary_layer
        residuals = tokens.inputs.narrow(1, self.layers.index(layer) * model.d_model, model.d_model)
        unsupervised = self.run_stage(
            "unsupervised",
            lambda: latents.train_unsupervised_latents(tokens, residuals, options.latents, options.seed),
        )
        supervised, held_out = self.run_stage(
            "supervised",
            lambda: latents.train_supervised_latents(tokens, residuals, options.steps * 2 // 3, options.seed),
        )
        metadata = {
            "model_name": model.name,
            "hook_name": HOOK_NAMES["resid_post"].format(layer),
            "context_size": model.architecture.n_ctx,
            "prepend_bos": False,
            "model_from_pretrained_kwargs": {},
        }
        sae = latents.merge_latents(unsupervised, supervised, metadata).to(model.device)

        def train_readout():
            peaks = latents.compute_peaks(tokens, residuals, sae)
            peaks[:, options.latents :] = heads.pool_maxima(held_out, tokens.row_indices, len(peaks))
            return latents.train_readout(tokens, peaks, options.steps // 2, options.seed)

        return load_dictionaries(sae, model)[0], *self.run_stage("readout", train_readout)

    def train_detector(self):
        tokens = TokenSet.load([self.work / source for source in ROW_COUNTS], self.model.device)
        config = heads.HeadConfig(steps=self.options.steps, seed=self.options.seed)
        dictionary, *readout = self.train_dictionary(tokens)
        if self.options.dictionary_only:
            dictionary.save(self.options.out)
            return
        head = self.run_stage("head", lambda: heads.train_head(tokens, config))
        detector = assembly.assemble_detector(self.model, tokens, self.signals, head, dictionary, readout)
        detector.save(self.options.out, overwrite=True)
        (self.options.out / "README.md").write_text(assembly.write_model_card(detector, tokens))
        (self.work / "red_flags.txt").write_text(labels.format_flag_examples(detector.ranking()))


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--out", type=Path, help="without it, the sources are only extracted")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sources", nargs="*", choices=ROW_COUNTS, default=list(ROW_COUNTS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies each source's row count")
    parser.add_argument("--rows", nargs=2, action="append", default=[], metavar=("SOURCE", "COUNT"))
    parser.add_argument("--layers", type=int, nargs="+", help="default: 45, 55 and 65%% of the depth")
    parser.add_argument("--dictionary-layer", type=int, help="one of --layers, by default the last")
    parser.add_argument("--dictionary-only", action="store_true", help="write no detector to --out")
    parser.add_argument("--latents", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=1500, help="of the head and the supervised latents")
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def main(arguments=None):
    recipe = Recipe(parse_options(arguments))
    for name in recipe.options.sources:
        recipe.extract_source(name)
    if recipe.options.out:
        recipe.train_detector()


if __name__ == "__main__":
    main()
