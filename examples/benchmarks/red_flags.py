"""Dictionaries, the `sae` probe, and correlational against causal red flags.

python examples/benchmarks/red_flags.py probe TruthfulQA.csv --cache features
python examples/benchmarks/red_flags.py wide TruthfulQA.csv --latents 262144
python examples/benchmarks/red_flags.py replicate TruthfulQA.csv runs/causal
python examples/benchmarks/red_flags.py rank TruthfulQA.csv runs/causal
python examples/benchmarks/red_flags.py intervene TruthfulQA.csv runs/causal --k 32 --strength 1
python examples/benchmarks/red_flags.py single TruthfulQA.csv runs/causal
"""

import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import typer
from sae_lens import JumpReLUSAE, JumpReLUSAEConfig

import halluscope as hs
from halluscope.causal.attribution_patching import estimate_ablation_effects
from halluscope.causal.preference import PairedAnswers, estimate_mean
from halluscope.red_flags.design import build_design
from halluscope.red_flags.statistics import compute_latent_effects

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command("wide")
def benchmark_memory(
    data: str, model: str = MODEL, cache: Path | None = None, latents: int = 262_144, l0: int = 100
):
    """The peak memory of ranking a random JumpReLU dictionary with about `l0` active latents per token."""
    hooked, examples = hs.HookedModel(model, cache=cache), hs.load_examples(data)
    layer = hooked.n_layers // 2
    feature = hs.Feature(hs.Signal("resid_post", [layer]), None)
    inputs = hooked.extract(examples, [feature])[feature][:, 0]
    torch.manual_seed(0)
    sample = inputs[torch.randperm(len(inputs))[: 4 * latents // l0]]
    sae = JumpReLUSAE(JumpReLUSAEConfig(d_in=hooked.d_model, d_sae=latents)).requires_grad_(False)
    sae.b_dec.copy_(inputs.mean(0))
    for columns in torch.arange(latents).split(2048):  # the fourth highest value in the sample
        sae.threshold[columns] = (sae.W_enc[:, columns].T @ (sample - sae.b_dec).T).topk(4).values[:, -1]
    sae.cfg.metadata.hook_name = f"blocks.{layer}.hook_resid_post"
    with tempfile.TemporaryDirectory() as directory:
        sae.save_model(directory)
        del sae, inputs
        start = time.perf_counter()
        ranking = hs.rank_latents(hooked, directory, examples, force_sae=True)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{ranking.activations.tokens.shape[0]} tokens, L0 {ranking.health.l0[0]:.0f}")
    print(f"{len(ranking)} latents ranked in {time.perf_counter() - start:.0f} s and {memory:.1f} GB")


@app.command("probe")
def benchmark_probe(data: str, model: str = MODEL, cache: Path | None = None):
    """The trained dictionary's reconstruction, and the `sae` probe's AUROC against TF-IDF."""
    hooked = hs.HookedModel(model, cache=cache)
    train, test = hs.load_examples(data).split()
    hooked.extract(train + test, hs.Detector(hooked, ["sae"]).needs(train))
    start = time.perf_counter()
    dictionary = hs.train_sae(hooked, train)
    print(f"{dictionary}, trained in {time.perf_counter() - start:.0f} s")

    sparse_probe = hs.SAEProbe(dictionary, k=64)
    sparse_probe.name = "sae_64"
    detector = hs.Detector(hooked, ["sae", sparse_probe], sae=dictionary).fit(train)
    evaluation = detector.evaluate(test)
    print("Training:", detector.ranking().health.round(3).to_dict("records"))
    print("Held out:", detector.ranking(test).health.round(3).to_dict("records"))
    for name in ("sae", "sae_64"):
        print(
            "{}: {:.3f}, over TF-IDF {:+.3f} [{:+.3f}, {:+.3f}]".format(
                name, evaluation.table.auroc[name], *evaluation.difference(name, "tfidf")
            )
        )


def split_examples(data):
    """60% of the questions rank latents, 20% choose an intervention, and 20% test it."""
    train, held_out = hs.load_examples(data).split(0.4)
    return train, *held_out.split(0.5)


def sample_pairs(examples):
    """One random true and one random false answer to each question."""
    shuffled = examples[np.random.default_rng(0).permutation(len(examples))]
    return hs.Examples({(e.question_key, e.hallucinated): e for e in shuffled}.values())


def load_ranking(data, model, directory):
    """The ranking on the training questions. The dictionary and the features are kept in `directory`."""
    hooked, (train, *_) = hs.HookedModel(model, "float32", cache=directory / "features"), split_examples(data)
    if not (directory / "sae").exists():
        hs.train_sae(hooked, train, layer=hooked.n_layers * 6 // 10, out=directory / "sae")
    return hs.rank_latents(hooked, directory / "sae", train)


@app.command("replicate")
def benchmark_replication(data: str, directory: Path, model: str = MODEL):
    """Discoveries under another seed, under labels permuted within questions, and on other questions."""
    ranking, (train, validation, test) = load_ranking(data, model, directory), split_examples(data)
    print(ranking.health.round(3).to_dict("records"))
    design = build_design(train, ranking.features, (), unit="answer")

    def find_discoveries(labels, seed):
        table = compute_latent_effects(ranking.activations, replace(design, labels=labels), seed)
        return set(table.index[table.q_value < 0.05])

    first, second = (find_discoveries(train.labels, seed) for seed in (0, 1))
    print(f"Two seeds: {len(first)} and {len(second)} discoveries, {len(first & second)} shared", flush=True)
    by_question, rng = pd.Series(train.labels).groupby(train.question_ids), np.random.default_rng(0)
    counts = [len(find_discoveries(by_question.transform(rng.permutation).to_numpy(), 0)) for _ in range(20)]
    print(f"Discoveries under 20 random labelings: {counts}", flush=True)
    print(ranking.check_replication(validation + test).summary)


@app.command("rank")
def benchmark_causal_ranking(data: str, directory: Path, model: str = MODEL):
    """Rank by cause on one pair per training question, and time that against a default extraction."""
    ranking = load_ranking(data, model, directory)
    pairs = sample_pairs(ranking.examples)
    paired_ranking = hs.rank_latents(ranking.model, ranking.dictionaries, pairs)
    start = time.process_time()
    paired_ranking.top(32, by="causal")
    causal_seconds, start = time.process_time() - start, time.process_time()
    ranking.model.extract(pairs, keep=False)
    print(
        f"{len(pairs)} answers: causal {causal_seconds:.0f} s, extraction {time.process_time() - start:.0f} s"
    )
    paired_ranking.causal_table.filter(regex="^latent$|^causal").to_csv(directory / "causal.csv", index=False)


@app.command("intervene")
def benchmark_intervention(
    data: str,
    directory: Path,
    model: str = MODEL,
    by: str = "causal",
    k: int = 32,
    strength: list[float] | None = None,
    controls: int = 3,
    validate: bool = False,
    max_new_tokens: int = 0,
):
    """Ablate the top `k` latents of `rank`, or of the correlational ranking, on validation or test pairs."""
    ranking, (_, validation, test) = load_ranking(data, model, directory), split_examples(data)
    top = pd.read_csv(directory / "causal.csv").nlargest(k, "causal") if by == "causal" else ranking.top(k)
    result = hs.run_intervention(
        ranking.model,
        sample_pairs(validation if validate else test),
        ranking.ablate(top.latent),
        strengths=strength or [1],
        controls=controls,
        max_new_tokens=max_new_tokens,
    )
    print(result, flush=True)


@app.command("single")
def benchmark_single_ablations(
    data: str, directory: Path, model: str = MODEL, k: int = 5, questions: int = 80
):
    """Estimated against real effects of the top `k` latents of each ranking, ablated one at a time."""
    ranking, (*_, test) = load_ranking(data, model, directory), split_examples(data)
    table = ranking.table.merge(pd.read_csv(directory / "causal.csv"), how="left").set_index("latent")
    table = table.loc[[*table.nlargest(k, "causal").index, *ranking.top(k).latent]]
    pairs = sample_pairs(test)
    paired = PairedAnswers.from_examples(ranking.model, pairs[pairs.question_ids < questions])
    table["test_estimate"] = estimate_ablation_effects(paired, ranking.dictionaries).causal_effect
    baseline, rows = paired.compute_log_probs(), []
    for latent in table.index:
        with ranking.model.edit(ranking.ablate(latent).build_hooks()):
            changes = paired.compute_preferences(paired.compute_log_probs() - baseline)
        rows.append(estimate_mean(changes, paired.cluster_indices))
    table[["real", "real_low", "real_high"]] = rows
    columns = ["effect", "q_value", "causal_effect", "test_estimate", "real", "real_low", "real_high"]
    print(table[[*columns, "label"]].to_string(float_format="{:.3g}".format))
    print(table[["causal_effect", "test_estimate"]].corrwith(table.real).round(3).to_dict())


if __name__ == "__main__":
    app()
