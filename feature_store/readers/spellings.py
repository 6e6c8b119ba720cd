"""Times, durations and numbers as spreadsheets and pandas save them. Parsers raise ValueError."""

import re
import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from decimal import Decimal

from feature_store.errors import SlurmfitError
from feature_store.units import DAY, parse_time

DATE_ORDERS = ("dmy", "mdy", "ymd")
NUMERIC_DATE = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019 \xa0\u202f])\d{3}(?:\1\d{3})*(?!\d)")
# With three digits or more, which is right within 1%, or with every digit of a small number.
_SCIENTIFIC = re.compile(r"\d(?:[.,]\d{2,15}E\+?\d\d?|[.,]\dE\+?0?[01]|E\+?00?)", re.IGNORECASE)
_SERIAL_DATE, _SERIAL_ORIGIN = re.compile(r"[3-7]\d{4}[.,]\d+"), datetime(1899, 12, 30)
_DAYS_IN_WORDS = re.compile(r"(\d+) days?(?:,? (\d+:\d\d:\d\d(?:\.\d+)?))?")
_ORDER_FIX = "Give --date-order dmy (day first), mdy (month first) or ymd."


class Ambiguous(ValueError):
    """A spelling with two meanings. It casts doubt on the whole file. The message follows the value."""


def plain_number(text: str) -> str:
    """Without thousands separators or an exponent. A unit may follow."""
    if _SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text.replace(',', '.')):f}"
    if not (match := _GROUPED.match(text)):
        return text
    if match[0].count(".") == 1:
        raise Ambiguous("whose point may mark thousands or decimals. Save the file without thousands separators.")
    return match[0].replace(match[1], "") + text[match.end() :]


def plain_duration(text: str) -> str:
    """`1 days 02:00:00`, as pandas, Python and Postgres write it, in sacct's form."""
    match = _DAYS_IN_WORDS.fullmatch(text)
    return f"{match[1]}-{match[2] or 0}" if match else text


def any_time(text: str, date_order: str | None) -> int:
    """Seconds since 1970, for a whole date with a time of day."""
    if _SERIAL_DATE.fullmatch(text):
        moment = _SERIAL_ORIGIN + timedelta(seconds=round(float(text.replace(",", ".")) * DAY))
        return parse_time(moment.isoformat())
    if not re.search(r"\d:\d\d", text):
        return parse_time(text if _SCIENTIFIC.fullmatch(text) else plain_number(text))
    if date := NUMERIC_DATE.match(text):
        readings = {_iso_date(date, order) for order in ([date_order] if date_order else _orders([date]))} - {None}
        if len(readings) > 1:
            raise Ambiguous(f"which can be read as more than one date. {_ORDER_FIX}")
        if not readings:
            raise ValueError(text)
        text = f"{readings.pop()}{text[date.end() :]}"
    from dateutil import parser  # type: ignore[import-untyped, unused-ignore]

    # A time without a year gets the year 1, which parse_time refuses.
    return parse_time(parser.parse(text, default=datetime.min, tzinfos=_offset_s).isoformat())


def _offset_s(zone: str | None, offset_s: int | None) -> int | None:
    if zone and offset_s is None and zone not in time.tzname:
        raise ValueError(zone)
    return offset_s


def _iso_date(date: re.Match[str], order: str) -> str | None:
    parts = dict(zip(order, date.group(1, 3, 4), strict=True))
    year = int(parts["y"]) + 2000 * (len(parts["y"]) < 4)
    try:
        return f"{datetime(year, int(parts['m']), int(parts['d'])):%Y-%m-%d}"
    except ValueError:
        return None


def _orders(dates: list[re.Match[str]]) -> list[str]:
    """The orders in which all of these are dates."""
    possible = [order for order in DATE_ORDERS if all(_iso_date(date, order) for date in dates)]
    # Whoever writes dates with points puts the day first.
    if "dmy" in possible and dates[0][2] == ".":
        return ["dmy"]
    # A history has no more years than days, and a year has two digits.
    years, days = {date[1] for date in dates}, {date[4] for date in dates}
    year_first = len(years) <= len(days) and all(len(year) == 2 for year in years)
    return [order for order in possible if order != "ymd" or year_first]


def date_order_of(times: Iterable[tuple[int, str]]) -> str | None:
    """The order that a file's dates show, given its times with their line numbers. None if they show none."""
    dates: dict[str, re.Match[str]] = {}
    possible = list(DATE_ORDERS)
    for number, text in times:
        date = NUMERIC_DATE.match(text)
        if not date and not dates:
            return None
        if date and date[0] not in dates and _orders([date]):
            dates[date[0]] = date
            possible = [order for order in possible if _iso_date(date, order)]
            if not possible:
                raise SlurmfitError(
                    f"line {number} has {text!r}, with day and month in another order than the lines above. "
                    "Write all dates in one way, or export it again."
                )
    orders = _orders(list(dates.values())) if dates else []
    return orders[0] if len(orders) == 1 else None
