import runpy
from pathlib import Path

import halluscope as hs


def test_the_api_page_is_current_and_describes_every_export():
    script = runpy.run_path(Path(__file__).parents[1] / "examples/make_reference.py")
    page = script["PATH"].read_text("utf-8")
    assert page == script["format_reference"](), "Run python examples/make_reference.py."
    assert [name for name in hs.__all__ if f"| `{name}" not in page] == [] and "|  |" not in page
