"""The whole recipe on a tiny model, with generated files in the layouts of the public data."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import halluscope as hs

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "pretraining"))

import heads
import latents
import pretrain
from activations import TokenSet
from minimal_pairs import generate_pairs

LATENT_COUNT = 64


def write_data(directory):
    pairs = pd.DataFrame(generate_pairs(120, seed=1))[
        ["question", "context", "answer", "hallucinated", "spans"]
    ]
    pairs = pairs.assign(group=pairs.index // 2, task="QA")
    kinds = [
        ["Conflict" if group % 2 else "Baseless"] * len(s) for group, s in pairs[["group", "spans"]].values
    ]
    pairs.assign(span_kinds=kinds).to_parquet(directory / "ragtruth_train.parquet")
    pairs.assign(task=np.repeat(["a", "b", "c", "podcast"], 30)).to_parquet(directory / "summedits.parquet")
    statements = pairs.drop(columns=["question", "context"]).assign(
        task=np.repeat(["counterfact", "facts"], 60)
    )
    statements.to_parquet(directory / "statements.parquet")
    pairs[["question"]].assign(answer=pairs.context).to_parquet(directory / "dolly_chats.parquet")
    questions = pairs[["question"]].assign(references=[["the"]] * len(pairs))
    questions.assign(subject=pairs.answer, subject_page_views=10_000).to_parquet(directory / "popqa.parquet")
    tables = {
        "trivia": questions.assign(category=pairs.index % 8),
        "nq_open": questions,
        "xquad_en": questions.assign(context=pairs.context),
        "halueval_qa": questions.assign(knowledge=pairs.context, right_answer="the"),
    }
    for name, table in tables.items():
        table.to_json(directory / f"{name}.jsonl", orient="records", lines=True)


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipe")
    write_data(root)
    model = tiny.save("llama", root / "model", max_position_embeddings=4096)
    options = {"data": root, "work": root / "work", "out": root / "out", "model": model, "scale": 0.015}
    options |= {"latents": LATENT_COUNT, "steps": 24}
    arguments = [*(f"--{name}", str(value)) for name, value in options.items()]
    pretrain.main(arguments)
    return arguments


@pytest.fixture(scope="module")
def recipe(arguments):
    return pretrain.Recipe(pretrain.parse_options(arguments))


@pytest.fixture(scope="module")
def tokens(recipe):
    return TokenSet.load([recipe.work / source for source in pretrain.ROW_COUNTS], "cpu")


def test_the_test_domain_is_left_out(tokens):
    assert set(tokens.rows.query("source == 'summedits'").task) == {"a", "b", "c"}


def test_the_saved_head_is_the_mean_of_the_fold_networks(recipe, tokens):
    detector = hs.Detector.load(recipe.options.out)
    weights, _ = recipe.run_stage("head", None)
    rows = tokens.rows.query("source == 'pairs'")[:4]
    indices, answers = tokens.select_tokens(tokens.to_tensor(rows.index))
    inputs = (tokens.inputs[indices].float() - weights["mean"]) / weights["std"]
    hidden = (torch.einsum("ti,imh->tmh", inputs, weights["hidden_weight"]) + weights["hidden_bias"]).relu()
    logits = (
        torch.einsum("tmh,mh->tm", hidden, weights["output_weight"][..., 0]) + weights["output_bias"][:, 0]
    )
    actual = detector.score_many(pretrain.corpus.to_examples(rows)).mlp
    expected = [logits.mean(1)[answers == index].logsumexp(0).item() for index in range(len(rows))]
    np.testing.assert_allclose(actual, expected, atol=0.02)
    assert not np.allclose(actual, heads.pool_logits(logits[:, 0], answers, len(rows)), atol=0.02)


def test_contributions_by_head_sum_to_the_logit(recipe):
    detector = hs.Detector.load(recipe.options.out)
    result, other = (
        detector.score("When?", answer, "It opens at ten.") for answer in ("It opens at nine.", "At ten.")
    )
    parts = result.attribution.query("probe == 'mlp'")
    # The remainder is the constant between the training mean and the group's mean.
    remainders = [r.attribution.query("probe == 'mlp' and feature == 'rest'") for r in (result, other)]
    assert remainders[0].contribution.item() == pytest.approx(remainders[1].contribution.item(), abs=1e-5)
    assert abs(result.signals["mlp"] - other.signals["mlp"]) > 0.01
    assert parts["head"].nunique() == tiny.N_HEADS
    assert result.attribution.contribution.sum() == pytest.approx(result.logit, abs=1e-4)


def test_ablating_a_supervised_latent_zeroes_it(recipe, tokens):
    (dictionary,) = hs.Detector.load(recipe.options.out).probes["sae"].dictionaries
    assert dictionary.labels.query("supervised").latent.tolist() == [
        LATENT_COUNT + index for index in range(len(latents.TARGETS))
    ]
    start = (len(recipe.layers) - 1) * tiny.D_MODEL
    residuals = tokens.inputs[None, :2000, start : start + tiny.D_MODEL].float()
    _, hook = dictionary.build_scaling_hook([LATENT_COUNT], 0)
    before, after = (dictionary.encode(x)[..., LATENT_COUNT].max() for x in (residuals, hook(residuals)))
    assert after < 0.02 * before


def test_a_second_run_resumes_and_ships_no_text(arguments, recipe, tokens):
    stages = {path: path.stat().st_mtime_ns for path in recipe.work.rglob("*.*") if path.suffix != ".txt"}
    pretrain.main(arguments)
    assert stages == {path: path.stat().st_mtime_ns for path in stages}
    saved = b"".join(path.read_bytes() for path in recipe.options.out.rglob("*.*"))
    assert b"Niu et al." in saved
    assert not any(answer[:30].encode() in saved for answer in tokens.rows.answer if len(answer) > 30)
