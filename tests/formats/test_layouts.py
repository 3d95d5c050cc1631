import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_the_layouts_are_those_of_the_makers_bindings(format):
    derived = runpy.run_path(str(ROOT / "schema" / "derive_layouts.py"))["render"](format)
    stored = (ROOT / "circlefuse" / "formats" / "layouts" / f"{format}.json").read_text()
    assert derived == stored, "run `python schema/derive_layouts.py`"
