from pathlib import Path

import nbformat
import pandas as pd
import pytest
from plotly.offline import get_plotlyjs, get_plotlyjs_version

from halluscope import plots
from halluscope.plots.page import render_draw_script, render_figure

nbclient, nbconvert = pytest.importorskip("nbclient"), pytest.importorskip("nbconvert")
NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_stores_no_output(path):
    cells = nbformat.read(path, 4).cells
    assert cells and not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def execute_cells(cells, directory):
    """Execute `cells` in place, and return their notebook."""
    notebook = nbformat.v4.new_notebook()
    notebook.cells = cells
    for index, cell in enumerate(cells):
        cell.id = str(index)
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": directory}}).execute()
    return notebook


def count_figures(cells):
    outputs = [*cell.get("outputs", []) for cell in cells]
    return sum("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)


def open_export(open_page, notebook, directory):
    path = directory / "notebook.html"
    path.write_text(nbconvert.HTMLExporter().from_notebook_node(notebook)[0])
    return open_page(path)[0]


def test_export_draws_every_figure_offline_and_keeps_the_renderer(open_page, tmp_path):
    sources = [
        "import pandas as pd, plotly.io as pio\nrenderer = pio.renderers.default",
        "from halluscope import plots",
        "figure = plots.by_layer(pd.DataFrame([[1.0, 2.0]]), ['a', '</script>'], 'Title')\nfigure",
        "figure.show()",
        "assert pio.renderers.default == renderer",
    ]
    notebook = execute_cells(list(map(nbformat.v4.new_code_cell, sources)), tmp_path)
    page = open_export(open_page, notebook, tmp_path)
    assert count_figures(notebook.cells) == page.locator(".hs-figure .plot-container").count() == 2
    assert page.locator(".xtick").last.text_content() == "</script>"
    assert nbformat.writes(notebook).count("* plotly.js v") == 1


def test_figure_without_the_embedded_library_requests_its_version(open_page, tmp_path):
    figure = plots.by_layer(pd.DataFrame([[1.0]]), ["a"], "Title")
    (tmp_path / "empty.html").write_text("")
    page, _ = open_page(tmp_path / "empty.html")
    page.route(
        f"**/plotly-{get_plotlyjs_version()}.min.js",
        lambda route: route.fulfill(body=get_plotlyjs(), content_type="text/javascript"),
    )
    page.set_content(render_figure(figure) + render_draw_script())
    assert page.locator("g.xtick").text_content() == "a"


@pytest.mark.real
def test_notebooks_run_without_stderr_and_export_every_figure(open_page, tmp_path):
    """The notebooks share one kernel to import only once. Its namespace is reset before each."""
    cells = {path.stem: nbformat.read(path, 4).cells for path in NOTEBOOKS}
    joined = [*[nbformat.v4.new_code_cell("%reset -f"), *own_cells] for own_cells in cells.values()]
    notebook = execute_cells(joined, tmp_path)
    outputs = [*cell.get("outputs", []) for cell in notebook.cells]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []

    page = open_export(open_page, notebook, tmp_path)
    assert page.locator(".hs-figure .plot-container").count() == count_figures(notebook.cells)
    assert page.locator(".hs-snapshot .hs-answer").first.is_visible()
    assert page.get_by_text("Stopped at token").first.is_visible()
    assert all(map(count_figures, cells.values()))
