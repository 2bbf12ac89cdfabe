"""The ONNX equivalent of `extract_date_parts`, in the proleptic Gregorian calendar.

Years start on 1 March, so that a leap day is the last day of its year. Day numbers count from
1 March of the year 0. The months from March have a cycle of 153 days in 5 months.
"""

from tabgrow.data.parsing.dates import SECONDS_PER_DAY
from tabgrow.distillation.onnx.builder import GraphBuilder

EPOCH_DAY_NUMBER = 719_468  # of 1 January 1970
EPOCH_WEEKDAY = 3  # a Thursday, where Monday is 0
MEAN_DAYS_PER_YEAR = 365.2425
JANUARY_INDEX = 10  # where March is 0
DAYS_BEFORE_JANUARY = 306


def add_date_parts(graph: GraphBuilder, timestamps: str) -> dict[str, str]:
    """Return a tensor for each of `DATE_PARTS`. `timestamps` are seconds since the Unix epoch."""
    milliseconds = graph.add_node("Round", graph.multiply_scalar(timestamps, 1000))
    seconds = graph.add_node("Div", milliseconds, 1000.0)
    epoch_days = graph.compute_quotient(seconds, SECONDS_PER_DAY)
    day_number = graph.add_scalar(epoch_days, EPOCH_DAY_NUMBER)

    year = _add_year(graph, day_number)
    days_since_march = graph.add_node("Sub", day_number, _add_year_start(graph, year))
    # month = (5 * days_since_march + 2) // 153, and month_start = (153 * month + 2) // 5.
    month = _add_scaled_quotient(graph, days_since_march, 5, 153)
    month_start = _add_scaled_quotient(graph, month, 153, 5)

    is_before_january = graph.add_node("Less", month, float(JANUARY_INDEX))
    january_year = graph.add_node("Where", is_before_january, graph.add_scalar(year, -1), year)
    january_start = graph.add_scalar(_add_year_start(graph, january_year), DAYS_BEFORE_JANUARY)
    return {
        "days": graph.add_node("Div", timestamps, float(SECONDS_PER_DAY)),
        "weekday": graph.compute_remainder(graph.add_scalar(epoch_days, EPOCH_WEEKDAY), 7),
        "day of year": graph.add_node("Sub", day_number, january_start),
        "day of month": graph.add_node("Sub", days_since_march, month_start),
        "time of day": graph.compute_remainder(seconds, SECONDS_PER_DAY),
    }


def _add_year(graph: GraphBuilder, day_number: str) -> str:
    # The estimate is either exact or too high by one.
    estimate = graph.compute_quotient(graph.add_scalar(day_number, 2), MEAN_DAYS_PER_YEAR)
    is_too_high = graph.add_node("Less", day_number, _add_year_start(graph, estimate))
    return graph.add_node("Where", is_too_high, graph.add_scalar(estimate, -1), estimate)


def _add_year_start(graph: GraphBuilder, year: str) -> str:
    """Return the day number of 1 March: `365 * year + year // 4 - year // 100 + year // 400`."""
    leap_days = graph.add_node(
        "Sub", graph.compute_quotient(year, 4), graph.compute_quotient(year, 100)
    )
    common_days = graph.multiply_scalar(year, 365)
    return graph.add_node("Sum", common_days, leap_days, graph.compute_quotient(year, 400))


def _add_scaled_quotient(graph: GraphBuilder, values: str, factor: int, divisor: int) -> str:
    """Return `(factor * values + 2) // divisor`."""
    dividend = graph.add_scalar(graph.multiply_scalar(values, factor), 2)
    return graph.compute_quotient(dividend, divisor)
