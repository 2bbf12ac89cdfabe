import os
import re
import subprocess
import sys
from inspect import signature
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier

import tabgrow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}

# Runs the demo from the unpacked wheel, with the packages of the extras hidden.
DEMO = """
import runpy, sys
from importlib.machinery import PathFinder
EXTRAS = "pandas polars catboost lightgbm matplotlib tabpfn tabicl transformers distributed".split()
EXTRAS += "onnx onnxruntime aiohttp anyio uvloop shap".split()
class CoreOnly(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in EXTRAS else super().find_spec(name, *rest)
sys.meta_path[sys.meta_path.index(PathFinder)] = CoreOnly
from tabgrow import *
from tabgrow import cli
assert "unpacked" in cli.__file__
runpy.run_path(sys.argv.pop(1))
assert cli.main("fit train.csv --target diagnosis -o model.tabgrow".split()) == 0
assert cli.main("grow model.tabgrow later.csv -o grown.tabgrow --report page.html".split()) == 0
assert cli.main("predict grown.tabgrow new.csv -o out.csv".split()) == 0
assert cli.main("check grown.tabgrow broken.csv --report check.html".split()) == 3
assert cli.main("update grown.tabgrow month.csv --forget gone.csv -o next.tabgrow".split()) == 0
assert cli.main("compact next.tabgrow -o small.tabgrow".split()) == 0
assert "torch._dynamo" not in sys.modules  # which is slow to import
"""


@pytest.mark.parametrize("example", EXAMPLES)
def test_documentation_example_runs_and_beats_constant_baseline(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(EXAMPLES[example], names)
    model = names.get("grown", names["model"])
    X, y = (names[name] for name in (("customers", "churned") if "churned" in names else "Xy"))
    X = X[model.feature_names_in_] if hasattr(model, "feature_names_in_") else X
    baseline = DummyClassifier().fit(X, y).score(X, y) if is_classifier(model) else 0
    assert model.score(X, y) > baseline + 0.4 * (1 - baseline)


def test_api_page_lists_every_public_name_with_its_parameters():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in tabgrow.__all__ if not re.search(rf"`{name}[`(]", page)] == []
    classes = (tabgrow.TabGrowClassifier, tabgrow.TabGrowRegressor)
    for section, owners in zip(page.split("## Functions"), [classes, [tabgrow]], strict=True):
        for name, parameters in re.findall(r"^\| `(\w+)\((.*?)\)` \|", section, re.M):
            function = next(getattr(owner, name) for owner in owners if hasattr(owner, name))
            actual = [word for word in signature(function).parameters if word != "self"]
            assert re.findall(r"(?:^|, )\**([A-Za-z]\w*)", parameters) == actual


def test_documentation_links_resolve():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (file or page.name)
            assert target.is_file()
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_demo_runs_from_wheel_without_extras(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "unpacked")
    command = [sys.executable, "-c", DEMO, ROOT / "examples" / "write_demo_tables.py", "."]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "unpacked"}, check=True)
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + 143


def test_imports_go_one_way():
    layers = (
        "utils data backbones tasks features predictors ensemble adaptation training "
        "distillation persistence io analysis estimators cli research"
    ).split()
    package = ROOT / "src" / "tabgrow"
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(layers)
    assert {path.name for path in package.glob("*.py")} == {"__init__.py", "__main__.py"}
    for index, layer in enumerate(layers):
        for path in (package / layer).rglob("*.py"):
            imported = re.findall(
                r"^ *(?:from|import) tabgrow\.(\w+)", path.read_text("utf-8"), re.M
            )
            assert set(imported) <= set(layers[: index + 1]), path
