"""What store.py and lookups.py agree on. It imports no database library."""

from feature_store.errors import SlurmfitError
from feature_store.records import UNNAMED_CLUSTER

# The latest of migrations/versions.
REVISION = "0002"
CONNECT_TIMEOUT_S = 5


class StoreError(SlurmfitError):
    pass


def unusable(store: str, error: BaseException) -> StoreError:
    cause = str(error).strip().splitlines()[0]
    return StoreError(
        f"cannot use {store}: {cause}. Check that it is running and open to this user, and the `database` setting."
    )


def cluster_among(names: list[str], known_name: str | None) -> str:
    """The name under which this host's history is stored, given the clusters that have any."""
    if known_name is None and len(names) > 1:
        raise SlurmfitError(f"the store holds clusters {', '.join(names)}. Set `cluster` in the configuration.")
    # History that was read before the cluster's name was known is this cluster's.
    if known_name is None or names == [UNNAMED_CLUSTER]:
        return names[0] if names else UNNAMED_CLUSTER
    return known_name
