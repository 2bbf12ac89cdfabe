import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabgrow.analysis.formatting import format_number
from tabgrow.analysis.reports.charts import make_regression_charts
from tabgrow.cli import main

MARKUP_NAMES = [
    "<script>document.title='ran'</script>",
    '"><img src=x onerror="document.title=1">',
    "</svg></table><h1>{{ 7 * 7 }}&amp;",
]
ALLOWED_TAGS = {
    *"html head meta title style body h1 h2 p div section bdi".split(),
    *"table tbody tr th td svg g path text polyline circle".split(),
}
HEADINGS = {
    "classification": ["ROC curve", "Calibration", "Confusion matrix", "Column importance"],
    "regression": ["Predictions", "Calibration", "Column importance"],
    "growth": ["New columns in use"],
}


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.attributes = set()
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory, make_patients):
    directory = tmp_path_factory.mktemp("reports")
    X, y = make_patients(60, 0)
    X.columns = [*MARKUP_NAMES, "scan"]
    X["<b>y"] = np.where(y == "ill", *MARKUP_NAMES[:2])
    table, base_table, model = (str(directory / name) for name in ("all.csv", "base.csv", "model"))
    X.to_csv(table, index=False)
    X.drop(columns=MARKUP_NAMES[2]).to_csv(base_table, index=False)
    assert main(["fit", base_table, "--mode", "instant", "--target", "<b>y", "-o", model]) == 0
    evaluate = ["evaluate", table, "--mode", "instant", "--folds", "2", "--target"]
    commands = {
        "classification": [*evaluate, "<b>y"],
        "regression": [*evaluate, MARKUP_NAMES[0]],
        "growth": ["grow", model, table, "-o", str(directory / "grown")],
    }
    for name, command in commands.items():
        assert main([*command, "--report", str(directory / f"{name}.html")]) == 0
    return directory


def assert_safe_and_complete(html, report_name):
    page = ParsedPage(html)
    assert set(page.tags) <= ALLOWED_TAGS
    assert page.tags.count("h1") == 1
    assert not page.attributes & {"src", "href", "onerror"}
    expected_texts = [*MARKUP_NAMES, *HEADINGS[report_name], "Column roles"]
    assert [text for text in expected_texts if text not in page.text] == []


@pytest.mark.parametrize("name", HEADINGS)
def test_report_is_self_contained_and_escapes_names(report_directory, name):
    assert_safe_and_complete((report_directory / f"{name}.html").read_text("utf-8"), name)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("name", HEADINGS)
def test_browser_renders_names_as_text(report_directory, name, tmp_path):
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    flags += " --disable-component-update --disable-sync --disable-quic"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    url = (report_directory / f"{name}.html").as_uri()
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", url]
    process = subprocess.run(command, capture_output=True, check=True, timeout=120)
    assert_safe_and_complete(process.stdout.decode(), name)


@given(start=st.floats(-1e9, 1e9), span=st.floats(1e-3, 1e9))
def test_chart_axis_covers_points_with_ticks_without_exponent(start, span):
    values = np.linspace(start, start + span, 20)
    for chart in make_regression_charts(values, values):
        assert 0 <= np.min(chart.points) <= np.max(chart.points) <= 1
        assert np.ptp(np.array(chart.points)) > 0.2
        assert not any("e" in tick for tick in chart.axis.ticks)


@pytest.mark.parametrize(
    ("number", "expected"),
    [(123456.7, "123,457"), (0.00012345, "0.000123"), (0, "0"), (-12.34, "-12.3")],
)
def test_format_number_uses_separators_and_significant_digits(number, expected):
    assert format_number(number) == expected
