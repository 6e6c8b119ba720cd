"""The reservations that a job's real limit could run into. Backfill tests them only against the lowered time."""

from collections.abc import Mapping
from functools import lru_cache

from feature_store.slurm import commands as slurm
from feature_store.slurm.lending import CLOSING_PREFIX
from feature_store.slurm.limits import Reservations
from feature_store.units import parse_time


def read_reservations(now: float, nodes_by_partition: Mapping[str, str]) -> Reservations:
    """The nodes are a host list, such as n[1-4]."""
    found: Reservations = {}
    for record in slurm.show("reservation"):
        # A node closes at once, but by its own clock.
        if (start := parse_time(record["StartTime"])) <= now or record["ReservationName"].startswith(CLOSING_PREFIX):
            continue
        hosts = _hosts(record.get("Nodes", ""))
        # A job in any partition may hold a licence.
        partitions = [name for name, nodes in nodes_by_partition.items() if not hosts or hosts & _hosts(nodes)]
        found[start] = found.get(start, frozenset()).union(partitions)
    return found


@lru_cache(maxsize=256)
def _hosts(host_list: str) -> frozenset[str]:
    """scontrol does this without asking the controller."""
    is_empty = host_list in ("", "(null)")
    return frozenset(() if is_empty else slurm.run("scontrol", "show", "hostnames", host_list).split())
