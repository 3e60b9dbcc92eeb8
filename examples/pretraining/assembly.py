"""Turns the trained networks and their out-of-fold scores into a calibrated detector."""

import copy
from pathlib import Path

import numpy as np
import torch
from activations import CONTRADICTION, UNKNOWN, UNSUPPORTED
from corpus import FOLD_COUNT, to_examples
from heads import pool_logits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import halluscope as hs
from halluscope.detector.detector import DetectorState, FittedDetector, ModelSignature, Provenance
from halluscope.detector.ensemble import OOD_KEY, ProbeEnsemble
from halluscope.detector.ood import OODDetector, select_ood_layer
from halluscope.detector.prompt_risk import PromptScorer, create_prompt_features, select_prompt_layers
from halluscope.detector.risk_model import CalibrationGroup, InputCondition, RiskModel, split_rows_by_group
from halluscope.evaluation.baselines import Baselines
from halluscope.probes import SAEProbe, TrainingSet
from halluscope.probes.mlp import MLPProbe, smooth_outputs
from halluscope.probes.spans import find_best_f1_threshold
from halluscope.red_flags.ranking import build_ranking

_PASSAGE = InputCondition(min_passage_length=1)
# An input belongs to the first group that covers it. None covers a long answer without a passage.
CONDITIONS = {
    "without a passage": InputCondition(max_passage_length=0, max_answer_length=300, answer_kind="text"),
    "with a bare yes or no": copy.replace(_PASSAGE, answer_kind="yes_no"),
    "with a record": copy.replace(_PASSAGE, passage_kind="record", max_answer_length=500),
    "with a record and a long answer": copy.replace(_PASSAGE, passage_kind="record"),
    "with a passage and a short answer": copy.replace(_PASSAGE, max_answer_length=120),
    "with a passage": copy.replace(_PASSAGE, max_answer_length=450),
    "with a passage and a long answer": _PASSAGE,
}
_MAX_CALIBRATION_ROWS = (
    500  # Of one source in one group, so that generated rows do not set a threshold alone.
)
_RANKED_ROWS, _DESCRIBED_ROWS, _BASELINE_ROWS = 1200, 96, 250  # Of each source.


def assemble_detector(model, tokens, signals, head, dictionary, readout):
    """`head` is the result of `train_head`, and `readout` that of `train_readout`."""
    (head_weights, outputs), (readout_weight, sae_scores) = head, readout
    rows = tokens.rows
    rows["mlp"] = pool_logits(outputs[:, 0], tokens.row_indices, len(rows)).cpu().numpy()
    rows["sae"] = sae_scores.cpu().numpy()
    labelled = rows[rows.is_learnable]

    described = to_examples(sample_rows(rows, _DESCRIBED_ROWS))
    dictionary = dictionary.with_labels(hs.describe_latents(model, dictionary, described))
    ranked = sample_rows(labelled, _RANKED_ROWS)
    examples, features = tokens.create_features(model, ranked.index, signals)
    ranking = build_ranking(model, [dictionary], examples, features, force_sae=True, unit="token")
    probes = {
        "mlp": create_mlp_probe(tokens, signals, head_weights, outputs),
        "sae": SAEProbe.from_ranking(ranking, readout_weight, 0.0),
    }

    ood_features = tokens.ood_features[tokens.to_tensor(ranked.index)].float().cpu()
    ood_detector = OODDetector.fit(ood_features, ranked.fold.to_numpy(), select_ood_layer(model))
    risk_model = RiskModel(list(probes), fit_groups(labelled), ood_detector, ["LATIN"])
    sample = sample_rows(labelled, _BASELINE_ROWS)
    _, features = tokens.create_features(model, sample.index, signals)
    feature_means = {
        key: ood_features.mean(0)[None, None] if key == OOD_KEY else features[feature].mean(0, keepdim=True)
        for key, feature in ProbeEnsemble(model, probes, ood_detector.layer).features.items()
    }
    # Generated rows occur in no user's data, so they need no keys.
    public = to_examples(labelled[~labelled.source.isin(["pairs", "edited passages"])])
    provenance = Provenance(
        labelled.groupby(["question", "context", "group"]).ngroups,
        public.split_rule,
        sorted(public.link_keys),
        training_set="the pretraining corpus",
    )
    baselines = Baselines.fit(to_examples(sample), sample.fold.to_numpy())
    state = DetectorState(
        probes, risk_model, baselines, provenance, feature_means, prompt_scorer=fit_prompt_scorer(model, rows)
    )
    return hs.Detector.from_fitted(FittedDetector(model, state, ModelSignature(model)))


def sample_rows(rows, count):
    """The first `count` rows of each source, which are whole groups in a random order."""
    return rows[rows.groupby("source").cumcount() < count]


def fit_groups(rows):
    """Calibrate each group on out-of-fold scores."""
    groups = {}
    for name, indices in split_rows_by_group(CONDITIONS, to_examples(rows)).items():
        members = sample_rows(rows.iloc[indices], _MAX_CALIBRATION_ROWS)
        if members.hallucinated.nunique() == 2:
            scores, labels = members[["mlp", "sae"]].to_numpy(float), members.hallucinated.to_numpy()
            group = CalibrationGroup.fit(scores, labels, condition=CONDITIONS[name])
            # Neither score decreases with another token, so an answer's running peak is its final logit.
            groups[name] = copy.replace(group, peak_logits=group.calibration.truthful_logits)
    return groups


def create_mlp_probe(tokens, signals, weights, outputs):
    """Average the folds' networks as one wider network, and calibrate the token risks on `outputs`."""
    smoothed = torch.cat([smooth_outputs(answer) for answer in outputs.cpu().split(tokens.lengths.tolist())])
    labels, sources = tokens.labels.cpu().numpy(), tokens.rows.source.to_numpy()[tokens.row_indices.cpu()]
    is_known = labels != UNKNOWN
    fits = [
        LogisticRegression(max_iter=300).fit(smoothed[is_known][::2], labels[is_known][::2] == kind)
        for kind in (CONTRADICTION, UNSUPPORTED)
    ]
    is_natural = sources == "ragtruth"
    risks = 1 - np.prod([fit.predict_proba(smoothed[is_natural])[:, 0] for fit in fits], axis=0)
    merged = weights | {
        "hidden_weight": weights["hidden_weight"].flatten(1).half(),
        "hidden_bias": weights["hidden_bias"].flatten(),
        "output_weight": weights["output_weight"].flatten(0, 1) / FOLD_COUNT,
        "output_bias": weights["output_bias"].mean(0),
        "span_weight": torch.tensor(np.stack([fit.coef_[0] for fit in fits], axis=1)).float(),
        "span_bias": torch.tensor([fit.intercept_[0] for fit in fits]).float(),
    }
    return MLPProbe(
        [(signal.kind, signal.layers and list(signal.layers)) for signal in signals],
        {name: weight.cpu() for name, weight in merged.items()},
        find_best_f1_threshold(risks, labels[is_natural] > 0),
    )


def fit_prompt_scorer(model, rows):
    rows = rows[rows.source == "own answers"].drop_duplicates(["question", "context"])
    examples = hs.Examples(copy.replace(example, extra={"generated": True}) for example in to_examples(rows))
    features = model.read(model.encode_prompts(examples), create_prompt_features(select_prompt_layers(model)))
    return PromptScorer.fit(TrainingSet(model, examples, features, rows.fold.to_numpy()))


def write_model_card(detector, tokens):
    """Fill model_card.md with the corpus's size and each source's out-of-fold AUROC."""
    rows, lines = tokens.rows.assign(token_count=tokens.lengths.cpu().numpy()), []
    for source, table in rows.groupby("source"):
        tasks = [task for _, task in table[table.is_learnable].groupby("task")]
        tasks = [task for task in tasks if task.hallucinated.nunique() == 2]
        aurocs = [
            f"{np.mean([roc_auc_score(task.hallucinated, task[name]) for task in tasks]):.3f}"
            if tasks
            else ""
            for name in ("mlp", "sae")
        ]
        lines.append(f"| {source} | {len(table):,} | {table.token_count.sum():,} | {' | '.join(aurocs)} |")
    natural = rows[rows.source == "ragtruth"]
    batch = detector.fitted_detector.risk_model.predict(
        natural[["mlp", "sae"]].to_numpy(float), None, to_examples(natural)
    )
    (dictionary,) = detector.probes["sae"].dictionaries
    return (Path(__file__).with_name("model_card.md").read_text()).format(
        model=detector.model.name,
        dictionary=dictionary.name,
        latent_count=dictionary.size,
        supervised_count=dictionary.labels.supervised.sum(),
        token_count=rows.token_count.sum(),
        f1_threshold=find_best_f1_threshold(batch.risk, natural.hallucinated.to_numpy() == 1),
        sources="\n".join(lines),
    )
