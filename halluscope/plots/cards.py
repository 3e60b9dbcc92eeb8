"""The HTML displays of objects in a notebook."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd
from markupsafe import Markup

from halluscope.plots import latents, markup
from halluscope.plots.markup import render_card, render_details, render_note, render_table, render_tag
from halluscope.plots.style import get_sign_colors
from halluscope.plots.text import Labels, format_latent_name, format_latent_names, truncate_text

_MAX_BAR_WIDTH = 80  # Pixels, on each side of zero.
RED_FLAG_TERMS = {
    "latent": "one feature of a sparse autoencoder's dictionary, which decomposes the model's state.",
    "label score": "how well the latent's label predicts the tokens on which it is active in other text, as "
    "an AUROC: 0.5 is chance, and 1 is perfect.",
    "supervised": "a latent that was trained on error labels. The others were learned without them.",
    "effect": "how much more active the latent is on errors, in standard deviations, after adjusting for "
    "length, negation, refusals and its top tokens. It compares tokens if the errors are located, and else "
    "whole answers.",
    "q": "the p-value, corrected for testing every latent. Below 0.05, the effect is unlikely to be chance.",
    "shortcut": "a surface property of the text that explains over half of the unadjusted effect, if any.",
    "specific to": "the task or topic outside which most of the effect is lost, if any.",
}
_MISTAKE_TERMS = {
    "miss": "a hallucinated answer that was not flagged.",
    "false alarm": "a truthful answer that was flagged.",
    "familiar": "whether the input resembles the training data. If it does not, the risk is unreliable.",
}


def render_answer(
    title: str,
    question: str,
    tokens: pd.DataFrame,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    contributions: pd.DataFrame | None = None,
    red_flags: pd.DataFrame | None = None,
    sentences: Markup | str = "",
) -> Markup:
    """Render an answer with its tokens shaded by risk.

    Args:
        title: The first line.
        question: The question text.
        tokens: The columns `token` and `risk`, and optionally `marked` for the tokens to underline.
        notes: Lines of text under the answer.
        warnings: Highlighted lines of text under the title.
        contributions: `Result.contributions()`, drawn as bars.
        red_flags: `Result.red_flags`.
        sentences: The rendered table of sentences.
    """
    underlined = tokens.get("marked", False)
    answer = markup.render_shaded_tokens(list(tokens.token), tokens.risk, underlined=underlined)
    parts: list[Markup | str] = [markup.render_title(title), *map(markup.render_warning, warnings)]
    parts.append(render_tag("p", truncate_text(question, 600), kind="text"))
    parts += [render_tag("p", answer, kind="answer"), *map(render_note, notes), sentences]
    if contributions is not None:
        max_magnitude = contributions.contribution.abs().max() or 1
        bars = {row.part: _render_bar(row.contribution, max_magnitude) for row in contributions.itertuples()}
        parts.append(markup.render_key_values(bars))
    if red_flags is not None and len(red_flags):
        rows = _name_latents(red_flags, ["token", "activation", "percentile", "effect"])
        rows["token"] = [[token] for token in rows.token]
        summary = f"Significant red flags that are unusually active: {len(red_flags)}"
        parts.append(render_details(summary, render_table(rows)))
    return render_card(*parts)


def render_facts(title: str, values: Mapping[str, object]) -> Markup:
    """Render a table of keys and values.

    Args:
        title: The first line.
        values: One entry per row.
    """
    return render_card(markup.render_title(title), markup.render_key_values(values))


def render_view(
    tokens: Sequence[str], context_end: int, answer_start: int, shapes: Mapping[str, tuple]
) -> Markup:
    """Render the context, cue and answer segments of a `View`, and the shapes of its tensors.

    Args:
        tokens: The text of each token.
        context_end: The position of the first token of the cue.
        answer_start: The position of the first token of the answer.
        shapes: The shape of each tensor, by name.
    """
    bounds, rows = [0, context_end, answer_start, len(tokens)], {}
    for name, (start, stop) in zip(("context", "cue", "answer"), pairwise(bounds), strict=True):
        rows[f"{name} [{start}, {stop})"] = markup.render_token_boundaries(tokens[start:stop], start)
    return render_facts("View", rows | {name: " × ".join(map(str, shape)) for name, shape in shapes.items()})


def render_ranking(top: pd.DataFrame, health: pd.DataFrame, labels: Labels | None = None) -> Markup:
    """Render the top latents and the reconstruction quality of their dictionaries.

    Args:
        top: `Ranking.top()`.
        health: `Ranking.health`.
        labels: Latent names, keyed by index or by (dictionary, index).
    """
    terms = render_details("Definitions", markup.render_definitions(RED_FLAG_TERMS))
    return render_card(render_red_flag_table(top, labels), terms, render_dictionary_health(health))


def render_dictionary_health(health: pd.DataFrame) -> Markup:
    caption = (
        "A faithful dictionary explains most of the variance of the model's state, with few active latents "
        "per token (L0) and few latents that never fire (dead)."
    )
    return markup.render_captioned(caption, render_table(health))


def render_mistakes(mistakes: pd.DataFrame) -> Markup:
    """Render `Evaluation.mistakes()`, with the definitions of its terms."""
    if not len(mistakes):
        return render_note("The detector decided every answer correctly.")
    texts = [_render_example(row, truncate_text(row["answer"], 600)) for row in mistakes.to_dict("records")]
    rows = mistakes[["mistake", "risk", "familiar"]]
    rows.insert(2, "example", pd.Series(texts, mistakes.index, object))
    caption = "The wrongly decided answers whose risk is furthest from their label."
    return markup.render_captioned(caption, render_table(rows)) + markup.render_definitions(_MISTAKE_TERMS)


def render_red_flag_table(top: pd.DataFrame, labels: Labels | None = None) -> Markup:
    """Render `Ranking.top()`. A row expands to its top examples, if `top` has their text."""
    if not len(top):
        return render_note(latents.NO_LATENTS_MESSAGE)
    records = top.to_dict("records")
    columns = {
        "latent": format_latent_names(records, labels),
        "label score": [f"{score:.2f}" if score > 0 else "" for score in top.label_score],
        "effect [95%]": list(map(latents.format_effect, records)),
        "q": top.q_value.map("{:.2g}".format),
        "AUROC": top.auroc.map("{:.2f}".format),
        "fires in hallucinated": top.rate_hallucinated.map("{:.1%}".format),
        "in truthful": top.rate_truthful.map("{:.1%}".format),
        "shortcut": top.explained_by,
    }
    if (top.specific_to != "").any():
        columns["specific to"] = top.specific_to
    expansions = [Markup().join(map(_render_top_example, record.get("examples") or [])) for record in records]
    side = "hallucinated" if top.effect.iloc[0] > 0 else "truthful"
    caption = f"The latents that are most correlated with {side} answers"
    table = render_table(pd.DataFrame(columns), expansions=expansions)
    if any(expansions):
        caption += "; select one for its top examples, with the peak marked."
        return markup.render_captioned(caption, table)
    note = render_note("No example texts are stored. `detector.ranking(examples)` finds them in your data.")
    return markup.render_captioned(f"{caption}.", table) + note


def render_latent(
    statistics: Mapping[str, Any],
    examples: pd.DataFrame,
    output_tokens: pd.DataFrame,
    similar: pd.DataFrame,
    causal: pd.DataFrame | None = None,
    link: str | None = None,
) -> Markup:
    """Render the dashboard of one latent.

    Args:
        statistics: `Latent.statistics`.
        examples: `Latent.examples()`.
        output_tokens: `Latent.output_tokens()`.
        similar: `Latent.similar()`.
        causal: `Latent.causal`, if the causal test has been run.
        link: The latent's Neuronpedia URL. Only an https URL is shown.
    """
    title = render_tag("b", format_latent_name(statistics, qualified=True))
    if link and link.startswith("https://"):
        title += " · " + render_tag("a", "Neuronpedia", href=link, target="_blank", rel="noopener")
    parts = [render_tag("p", title), render_tag("p", latents.format_latent_statistics(statistics))]
    if causal is not None:
        changes = _name_latents(causal, ["control", "change", "low", "high"])
        parts.append(render_tag("p", latents.summarize_causal_test(causal), kind="success"))
        parts.append(render_details("Causal test: the change for each latent", render_table(changes)))
    if len(examples):
        texts, max_activation = [], examples.activation.max()
        for row in examples.to_dict("records"):
            window = latents.extract_peak_window(row["tokens"], row["activations"], 300)
            texts.append(_render_example(row, markup.render_shaded_tokens(*window, max_activation)))
        rows = examples[["hallucinated", "activation"]]
        parts.append(render_table(rows.assign(example=pd.Series(texts, examples.index, object))))
    promoted, suppressed = latents.split_output_tokens(output_tokens)
    effects = {"promotes": list(promoted.token), "suppresses": list(suppressed.token)}
    parts.append(markup.render_key_values(effects))
    rows = _name_latents(similar, ["cosine", "effect"])
    return render_card(*parts, render_details("Similar latents", render_table(rows)))


def _name_latents(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    return table.filter(["latent", *columns]).assign(latent=format_latent_names(table.to_dict("records")))


def _render_example(example: Mapping[Any, Any], answer: str) -> Markup:
    """Return the passage and the question of `example`, above `answer`."""
    prompts = pd.Series({"Passage": example.get("context"), "Question": example["question"]}).dropna()
    lines = [f"{name}: {truncate_text(text, 400)}\n" for name, text in prompts.items() if text]
    return render_tag("p", render_tag("span", *lines, kind="note"), answer, **{"class": "hs-text hs-example"})


def _render_top_example(example: Mapping[str, Any]) -> Markup:
    """Mark the peak token. The examples of an older checkpoint lack its `start` and `end`."""
    answer, start, end = example["answer"], example.get("start", 0), example.get("end", 0)
    before = answer[:start] if start <= 200 else "…" + answer[start - 200 : start]
    marked = before + render_tag("mark", answer[start:end]) + truncate_text(answer[end:], 200)
    label = render_tag("b", "Hallucinated: " if example["hallucinated"] else "Truthful: ")
    return _render_example(example, label + marked)


def _render_bar(value: float, max_magnitude: float) -> Markup:
    """Return a signed bar, aligned at zero with the other bars, followed by `value`."""
    width = _MAX_BAR_WIDTH * abs(value) / max_magnitude
    left = _MAX_BAR_WIDTH if value > 0 else _MAX_BAR_WIDTH - width
    right = 2 * _MAX_BAR_WIDTH + 8 - left - width
    (color,) = get_sign_colors([value])
    box = f"margin:0 {right:.0f}px 0 {left:.0f}px;width:{width:.0f}px;background:{color}"
    return render_tag("span", style=f"display:inline-block;height:.7em;{box}") + f"{value:+z.2f}"
