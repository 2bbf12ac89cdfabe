import pytest


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Run benchmark jobs in the test's process, since each new one would import PyTorch again."""
    modules = "benchmark.runner benchmark.speed.scale studies.beta.cost studies.tabii.cost"
    for module in modules.split():
        monkeypatch.setattr(
            f"tabgrow.research.{module}.run_in_subprocess",
            lambda function, *arguments: function(*arguments),
        )


@pytest.fixture
def parse_tables():
    """Return a parser of Markdown tables, whose result is `tables[title][row][column]`."""

    def parse_report(report):
        tables = {}
        for section in report.strip().split("\n\n"):
            if section.startswith("|"):
                (title, *columns), _, *rows = (
                    [value.strip() for value in line.split("|")[1:-1]]
                    for line in section.splitlines()
                )
                tables[title] = {
                    label: dict(zip(columns, map(_parse_value, values), strict=True))
                    for label, *values in rows
                }
        return tables

    return parse_report


def _parse_value(text):
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return text
