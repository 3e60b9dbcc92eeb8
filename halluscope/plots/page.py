"""Figures as HTML that scales down to its container, and a self-contained page of figures and tables."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup
lazy from plotly.graph_objects import Figure
lazy from plotly.io.json import to_json_plotly
lazy from plotly.offline import get_plotlyjs, get_plotlyjs_version

from halluscope.plots.markup import render_captioned, render_card, render_tag, render_warning

# Inverts the lightness and preserves the hue, so that one figure serves both themes.
DARK_FILTER = "filter:invert(.92) hue-rotate(180deg)"
# The layout is in pixels, so a narrow container scales the figure. Plotly.js corrects hover for a transform.
_DRAW_SCRIPT = """
for (const source of document.querySelectorAll(".hs-figure:not(:has(div)) > script")) {
  const container = source.parentElement, plot = container.appendChild(document.createElement("div"));
  const {data, layout} = JSON.parse(source.textContent);
  const config = {displaylogo: false, showSendToCloud: false, toImageButtonOptions: {format: "svg"}};
  plot.style.cssText = `position:absolute;width:${layout.width}px;transform-origin:0 0`;
  new ResizeObserver(async () => {
    plot.style.transform = `scale(${container.clientWidth / layout.width})`;
    if (!container.clientWidth || plot.hasChildNodes()) return;
    if (!window.Plotly) await import("https://cdn.plot.ly/plotly-VERSION.min.js");
    Plotly.newPlot(plot, data, layout, config);
  }).observe(container);
}
"""
_DEFAULT_WIDTH, _DEFAULT_HEIGHT = 700, 450  # Plotly's defaults, for a custom probe's figure.
_POLICY = "default-src 'none';script-src 'unsafe-inline';style-src 'unsafe-inline';img-src data: blob:"
_HEAD = Markup(f"""<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<link rel="icon" href="data:,">""")
_CSS = Markup(f"""
:root{{color-scheme:light dark}}
body{{font:15px system-ui,sans-serif;margin:2em auto;padding:0 1em;max-width:1080px;color:#1a1a1a}}
h1{{margin-bottom:0}} h2{{margin-top:1.8em;border-bottom:1px solid #8884}}
nav a{{display:inline-block;margin-right:1.2em}}
.hs-success,.hs-warning{{font-size:1.15em}}
figure:has(> .hs-figure){{display:inline-flex;flex-direction:column-reverse;vertical-align:top;
 max-width:100%}}
figure:has(> .hs-figure) figcaption{{contain:inline-size;padding:0 20px 1em 10px}}
@media (max-width:600px){{table{{font-size:12px}}}}
@media screen and (prefers-color-scheme:dark){{
 body{{color:#e6e6e6;background:#141414}}
 .hs-figure{{{DARK_FILTER}}}
}}
""")
_NO_SCRIPT_MESSAGE = (
    "The figures require JavaScript. Open this file in a browser, or select “Trust HTML” in JupyterLab."
)


def render_figure(figure: Figure) -> Markup:
    """Return the container and data of `figure`. It is drawn when visible, after `render_draw_script`."""
    width, height = figure.layout.width or _DEFAULT_WIDTH, figure.layout.height or _DEFAULT_HEIGHT
    content = figure.to_dict()
    content["layout"] |= {"width": width, "height": height}
    source = Markup(to_json_plotly(content).replace("<", "\\u003c"))
    size = f"position:relative;overflow:hidden;width:{width}px;max-width:100%;aspect-ratio:{width}/{height}"
    return render_tag("div", render_tag("script", source, type="application/json"), kind="figure", style=size)


def render_draw_script() -> Markup:
    """Return the script that draws the preceding figures. A page that lacks Plotly.js downloads it."""
    return render_tag("script", Markup(_DRAW_SCRIPT.replace("VERSION", get_plotlyjs_version())))


def render_library_script() -> Markup:
    """Return Plotly.js as an inline script of about 5 MB."""
    return render_tag("script", Markup(get_plotlyjs()))


def render_page(
    title: str, header: Sequence[Markup], sections: Mapping[str, Sequence[Markup | Figure]]
) -> str:
    """Return an HTML document that makes no network request.

    Args:
        title: The page title.
        header: The content between the title and the navigation links.
        sections: The content under each heading. Empty sections are omitted.
    """
    anchors = {name: name.lower().replace(" ", "-") for name, parts in sections.items() if parts}
    links = Markup(" ").join(render_tag("a", name, href=f"#{anchor}") for name, anchor in anchors.items())
    has_figures = any(not isinstance(part, Markup) for parts in sections.values() for part in parts)
    warning = render_tag("noscript", render_warning(_NO_SCRIPT_MESSAGE)) if has_figures else ""
    scripts = render_library_script() + render_draw_script() if has_figures else ""
    parts = [render_tag("h1", title), warning, *header, render_tag("nav", links)]
    for name, anchor in anchors.items():
        contents = map(_render_part, sections[name])
        parts.append(render_tag("section", render_tag("h2", name), *contents, id=anchor))
    head = render_tag("head", _HEAD, render_tag("title", title), render_tag("style", _CSS))
    body = render_tag("body", render_card(*parts), scripts)
    return f"<!doctype html>\n{render_tag('html', head, body, lang='en')}"


def _render_part(part: Markup | Figure) -> Markup:
    if isinstance(part, Markup):
        return part
    meta = part.layout.meta  # A custom probe's figure may lack a caption.
    return render_captioned(meta.get("caption", "") if isinstance(meta, dict) else "", render_figure(part))
