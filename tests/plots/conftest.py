import os
import shutil
from dataclasses import replace

import pytest
import synthetic

import halluscope as hs


@pytest.fixture(scope="session")
def markup_text():
    """Text that HTML, MathJax and Plotly would each interpret as markup."""
    return "<script>a()</script> <b>b</b> $x$ %{x} &amp;"


@pytest.fixture(scope="session")
def markup_examples(markup_text):
    """Held-out examples with `markup_text` in every field."""
    return hs.Examples(
        replace(
            e,
            question=f"{markup_text} {e.question}",
            answer=f"{markup_text} {e.answer}",
            extra={"<b>kind</b>": f"<b>$x$ %{{x}} {e.extra['parity']}"},
        )
        for e in synthetic.examples(12, seed=1)
    )


@pytest.fixture(scope="session")
def evaluation(detector, markup_examples):
    return detector.evaluate(markup_examples)


@pytest.fixture(scope="session")
def result(red_flag_detector, markup_text):
    return red_flag_detector.score(
        markup_text, f"{markup_text} the the\n東京 🎉 {synthetic.TELL}", f"The river 東京 {markup_text}"
    )


@pytest.fixture(scope="session")
def chromium_path():
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip("Chromium is not installed")


@pytest.fixture(scope="module")
def open_page(chromium_path):
    """A function from a path to its page and a list of console messages, errors and network requests."""
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium_path,
            chromium_sandbox=os.geteuid() != 0,
            args=["--disable-background-networking", "--disable-component-update"],
        )

        def open_page(path, java_script_enabled=True, **options):
            page, errors = (
                browser.new_page(offline=True, java_script_enabled=java_script_enabled, **options),
                [],
            )
            page.on("console", lambda message: errors.append(message.text))
            page.on("pageerror", errors.append)
            page.on(
                "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or errors.append(r.url)
            )
            page.goto(path.as_uri())
            if java_script_enabled:
                page.wait_for_function(
                    "() => [...document.querySelectorAll('.hs-figure')].every(f => f.innerText)"
                )
            return page, errors

        yield open_page


@pytest.fixture
def published_outputs(monkeypatch):
    """The method and the HTML of each call to a `DisplayHandle`."""
    outputs = []
    for method in ("display", "update"):
        monkeypatch.setattr(
            f"IPython.display.DisplayHandle.{method}",
            lambda _, bundle, raw, method=method: outputs.append((method, bundle["text/html"])),
        )
    return outputs
