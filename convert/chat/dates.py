"""The date that a template is told. It is never today's, so that no result depends on the day."""

import re
from datetime import date

SAMPLE_DAY = date(2087, 11, 23)
MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
DIRECTIVE = re.compile(r"%-?.", re.DOTALL)

_ON_EVERY_SYSTEM = "aAcfHIjMpSUwWxX"


def fields_of(day: date) -> dict[str, str]:
    """The text of each directive that takes only the year, the month or the day of the month, longest first."""
    month = MONTHS[day.month - 1]
    return {
        "%F": day.isoformat(),
        "%D": f"{day:%m/%d/%y}",
        "%B": month,
        "%Y": str(day.year),
        "%b": month[:3],
        "%y": f"{day:%y}",
        "%m": f"{day:%m}",
        "%d": f"{day:%d}",
        "%e": f"{day.day:2}",
        "%-m": str(day.month),
        "%-d": str(day.day),
    }


def format_day(day: date, format_: str) -> str:
    """Like strftime, but it raises on no system: a directive that only some have gives nothing."""
    fields = fields_of(day) | {f"%{letter}": day.strftime(f"%{letter}") for letter in f"{_ON_EVERY_SYSTEM}%"}
    return DIRECTIVE.sub(lambda match: fields.get(match[0], ""), format_)
