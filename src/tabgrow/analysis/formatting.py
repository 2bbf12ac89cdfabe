"""Format numbers for printed and HTML reports."""

import math


def format_number(number: float, digits: int = 3) -> str:
    """Return at least `digits` significant digits, with thousands separators.

    Only a magnitude outside (1e-7, 1e15) gets an exponent.
    """
    if not 1e-7 < abs(number) < 1e15:
        return f"{number:.{digits}g}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(number))))
    return f"{number:,.{decimals}f}"
