"""What training leaves for the server: the families that a lower frequency suits."""

import msgspec


class FrequencyPlan(msgspec.Struct, frozen=True, kw_only=True):
    frequency_mhz: int
    top_mhz: int
    expected_saving: float
    expected_slowdown: float
    # The setting under which it was chosen.
    max_slowdown: float


# By partition, and then by family.
Plans = dict[str, dict[int, FrequencyPlan]]


def decode_plans(stored: str | None) -> Plans:
    return msgspec.json.decode(stored or "{}", type=Plans)
