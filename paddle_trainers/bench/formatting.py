"""How verdicts, tables and pages write a number."""


def format_number(value: float) -> str:
    """Four significant digits, or every digit of a larger whole part."""
    if 999.95 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"
