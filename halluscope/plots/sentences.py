"""The HTML table of an answer's sentences and their evidence."""

import pandas as pd
from markupsafe import Markup

from halluscope.plots.markup import render_note, render_shaded_tokens, render_table


def render_sentences(sentences: pd.DataFrame) -> Markup:
    """Render `Result.sentences`, or nothing for a single sentence without evidence."""
    has_evidence = sentences.evidence.notna().any()
    if len(sentences) < 2 and not has_evidence:
        return Markup()
    shaded = [render_shaded_tokens([row.text], [row.risk]) for row in sentences.itertuples()]
    columns = {"sentence": pd.Series(shaded, dtype=object), "risk": sentences.risk.map("{:.2f}".format)}
    if (sentences.kind != "claim").any():
        columns["kind"] = sentences.kind
    if not has_evidence:
        return render_table(pd.DataFrame(columns))
    table = pd.DataFrame(columns).join(sentences[["evidence", "passage"]].dropna(axis=1, how="all"))
    caption = "The evidence is the source sentence that the model attended to most, whether or not it agrees."
    return render_table(table) + render_note(caption)
