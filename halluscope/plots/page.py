"""A self-contained HTML page of figures and tables."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from halluscope.plots.canvas import Figure, get_caption
from halluscope.plots.embedding import DARK_FILTER, render_draw_script, render_figure, render_library_script
from halluscope.plots.markup import render_captioned, render_card, render_tag, render_warning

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
    content = render_card(
        render_tag("h1", title),
        render_tag("noscript", render_warning(_NO_SCRIPT_MESSAGE)),
        *header,
        render_tag("nav", links),
        *(
            render_tag("section", render_tag("h2", name), *map(_render_part, sections[name]), id=anchor)
            for name, anchor in anchors.items()
        ),
    )
    head = render_tag("head", _HEAD, render_tag("title", title), render_tag("style", _CSS))
    body = render_tag("body", content, render_library_script(), render_draw_script())
    return f"<!doctype html>\n{render_tag('html', head, body, lang='en')}"


def _render_part(part: Markup | Figure) -> Markup:
    return part if isinstance(part, Markup) else render_captioned(get_caption(part), render_figure(part))
