"""Draws whole periods to be enforced or left alone. Every controller, and the report, gets the same draw."""

from hashlib import blake2b


def is_left_alone(period_s: int, time: float) -> bool:
    """Periods count from 1970 and come in pairs. One of each pair is left alone, so that slow trends cancel."""
    pair, place = divmod(int(time // period_s), 2)
    return blake2b(f"{period_s} {pair}".encode(), digest_size=1).digest()[0] % 2 == place
