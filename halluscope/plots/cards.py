"""The HTML displays of objects in a notebook."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from markupsafe import Markup

from halluscope.plots.latents import (
    NO_LATENTS_MESSAGE,
    format_effect,
    format_latent_statistics,
    split_output_tokens,
    summarize_causal_test,
)
from halluscope.plots.markup import (
    render_captioned,
    render_card,
    render_definitions,
    render_details,
    render_key_values,
    render_note,
    render_shaded_tokens,
    render_table,
    render_tag,
    render_title,
    render_token_boundaries,
    render_token_list,
    render_warning,
)
from halluscope.plots.style import HALLUCINATED_COLOR, TRUTHFUL_COLOR
from halluscope.plots.text import Labels, format_latent_name, format_latent_names, truncate_text
from halluscope.plots.token_text import extract_peak_window

_MAX_BAR_WIDTH = 80  # Pixels, on each side of zero.
_RED_FLAG_TERMS = {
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
    answer = render_shaded_tokens(list(tokens.token), tokens.risk, underlined=tokens.get("marked", False))
    parts = [
        render_title(title),
        *map(render_warning, warnings),
        render_tag("p", truncate_text(question, 600), kind="text"),
        render_tag("p", answer, kind="answer"),
        *map(render_note, notes),
        sentences,
    ]
    if contributions is not None:
        max_magnitude = contributions.contribution.abs().max() or 1
        bars = {row.part: _render_bar(row.contribution, max_magnitude) for row in contributions.itertuples()}
        parts.append(render_key_values(bars))
    if red_flags is not None and len(red_flags):
        names = format_latent_names(red_flags.to_dict("records"))
        rows = red_flags[["token", "activation", "percentile", "effect"]]
        rows = rows.assign(token=[[token] for token in rows.token])
        rows.insert(0, "latent", names)
        summary = f"Significant red flags that are unusually active: {len(red_flags)}"
        parts.append(render_details(summary, render_table(rows)))
    return render_card(*parts)


def render_facts(title: str, values: Mapping[str, object]) -> Markup:
    """Render a table of keys and values.

    Args:
        title: The first line.
        values: One entry per row.
    """
    return render_card(render_title(title), render_key_values(values))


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
    bounds = {
        "context": (0, context_end),
        "cue": (context_end, answer_start),
        "answer": (answer_start, len(tokens)),
    }
    segments = {
        f"{name} [{start}, {stop})": render_token_boundaries(tokens[start:stop], start)
        for name, (start, stop) in bounds.items()
    }
    shape_texts = {name: " × ".join(map(str, shape)) for name, shape in shapes.items()}
    return render_facts("View", {**segments, **shape_texts})


def render_ranking(top: pd.DataFrame, health: pd.DataFrame, labels: Labels | None = None) -> Markup:
    """Render the top latents and the reconstruction quality of their dictionaries.

    Args:
        top: `Ranking.top()`.
        health: `Ranking.health`.
        labels: Latent names, keyed by index or by (dictionary, index).
    """
    terms = render_details("Definitions", render_red_flag_terms())
    return render_card(render_red_flag_table(top, labels), terms, render_dictionary_health(health))


def render_red_flag_terms() -> Markup:
    return render_definitions(_RED_FLAG_TERMS)


def render_dictionary_health(health: pd.DataFrame) -> Markup:
    caption = (
        "A faithful dictionary explains most of the variance of the model's state, with few active latents "
        "per token (L0) and few latents that never fire (dead)."
    )
    return render_captioned(caption, render_table(health))


def render_mistakes(mistakes: pd.DataFrame) -> Markup:
    """Render `Evaluation.mistakes()`, with the definitions of its terms."""
    if not len(mistakes):
        return render_note("The detector decided every answer correctly.")
    texts = [_render_example(row, truncate_text(row["answer"], 600)) for row in mistakes.to_dict("records")]
    rows = mistakes[["mistake", "risk"]].assign(
        example=pd.Series(texts, mistakes.index, object), familiar=mistakes.familiar
    )
    caption = "The wrongly decided answers whose risk is furthest from their label."
    return render_captioned(caption, render_table(rows)) + render_definitions(_MISTAKE_TERMS)


def render_red_flag_table(top: pd.DataFrame, labels: Labels | None = None) -> Markup:
    """Render `Ranking.top()`. A row expands to its top examples, if `top` has their text."""
    if not len(top):
        return render_note(NO_LATENTS_MESSAGE)
    records = top.to_dict("records")
    names = format_latent_names(records, labels)
    rows = [
        {
            "latent": name,
            "label score": f"{record['label_score']:.2f}" if record["label_score"] > 0 else "",
            "effect [95%]": format_effect(record),
            "q": f"{record['q_value']:.2g}",
            "AUROC": f"{record['auroc']:.2f}",
            "fires in hallucinated": f"{record['rate_hallucinated']:.1%}",
            "in truthful": f"{record['rate_truthful']:.1%}",
            "shortcut": record["explained_by"],
        }
        | ({"specific to": record["specific_to"]} if (top.specific_to != "").any() else {})
        for name, record in zip(names, records, strict=True)
    ]
    expansions = [Markup().join(map(_render_top_example, record.get("examples") or [])) for record in records]
    side = "hallucinated" if top.effect.iloc[0] > 0 else "truthful"
    caption = f"The latents that are most correlated with {side} answers"
    table = render_table(pd.DataFrame(rows, dtype=object), expansions=expansions)
    if any(expansions):
        return render_captioned(f"{caption}; select one for its top examples, with the peak marked.", table)
    note = render_note("No example texts are stored. `detector.ranking(examples)` finds them in your data.")
    return render_captioned(f"{caption}.", table) + note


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
    parts = [render_tag("p", title), render_tag("p", format_latent_statistics(statistics))]
    if causal is not None:
        changes = causal[["latent", "control", "change", "low", "high"]]
        parts.append(render_tag("p", summarize_causal_test(causal), kind="success"))
        parts.append(render_details("Causal test: the change for each latent", render_table(changes)))
    if len(examples):
        texts = []
        for row in examples.to_dict("records"):
            window = extract_peak_window(row["tokens"], row["activations"], 300)
            texts.append(_render_example(row, render_shaded_tokens(*window, examples.activation.max())))
        rows = examples[["hallucinated", "activation"]]
        parts.append(render_table(rows.assign(example=pd.Series(texts, examples.index, object))))
    promoted, suppressed = (render_token_list(rows.token) for rows in split_output_tokens(output_tokens))
    parts.append(render_key_values({"promotes": promoted, "suppresses": suppressed}))
    rows = similar.filter(["latent", "cosine", "effect"]).assign(
        latent=[format_latent_name(row) for row in similar.to_dict("records")]
    )
    return render_card(*parts, render_details("Similar latents", render_table(rows)))


def _render_example(example: Mapping[Any, Any], answer: str) -> Markup:
    """Return the passage and the question of `example`, above `answer`."""
    prompts = {"Passage": example.get("context"), "Question": example["question"]}
    lines = [
        f"{name}: {truncate_text(text, 400)}\n"
        for name, text in prompts.items()
        if isinstance(text, str) and text
    ]
    return render_tag("p", render_tag("span", *lines, kind="note"), answer, **{"class": "hs-text hs-example"})


def _render_top_example(example: Mapping[str, Any]) -> Markup:
    """Mark the peak token. The examples of an older checkpoint lack its `start` and `end`."""
    answer, start, end = example["answer"], example.get("start", 0), example.get("end", 0)
    before = "…" * (start > 200) + answer[max(0, start - 200) : start]
    marked = before + render_tag("mark", answer[start:end]) + truncate_text(answer[end:], 200)
    label = render_tag("b", "Hallucinated: " if example["hallucinated"] else "Truthful: ")
    return _render_example(example, label + marked)


def _render_bar(value: float, max_magnitude: float) -> Markup:
    """Return a signed bar, aligned at zero with the other bars, followed by `value`."""
    width = _MAX_BAR_WIDTH * abs(value) / max_magnitude
    left, color = (
        (_MAX_BAR_WIDTH, HALLUCINATED_COLOR) if value > 0 else (_MAX_BAR_WIDTH - width, TRUTHFUL_COLOR)
    )
    right = 2 * _MAX_BAR_WIDTH + 8 - left - width
    box = f"margin:0 {right:.0f}px 0 {left:.0f}px;width:{width:.0f}px;background:{color}"
    return render_tag("span", style=f"display:inline-block;height:.7em;{box}") + f"{value:+z.2f}"
