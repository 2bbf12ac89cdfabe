"""Options for the properties of a file that cannot always be detected."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """
    Parameters
    ----------
    decimal
        The decimal separator of ambiguous numbers, such as 1,234.
    dates
        The order of day and month in ambiguous dates, such as 01/02/2024.
    encoding
        The character encoding of a text file, such as cp1250 or cp932. Detected by default.
    sheet
        The sheet to read, if several sheets of a workbook have the expected columns.
    header
        Whether the file has a header row. Without one, the columns are named x0, x1 and so on.
    all_rows
        Treat rows that look like totals or units as data, and labels such as NA as classes.
    """

    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    all_rows: Annotated[bool, Parameter(negative=())] = False
