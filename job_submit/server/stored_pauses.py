"""The pauses in the store, through which they reach other controllers."""

import msgspec
import sqlalchemy as sa

from feature_store.db.clusters import ClusterState, write_state
from job_submit.state.pauses import Pause, Switch


def stored_pause(state: ClusterState) -> Pause:
    switches = msgspec.json.decode(state.pause_switches or "[]", type=tuple[Switch, ...])
    return Pause(paused=bool(state.paused), at=state.paused_at or 0, switches=switches)


def store_pause(connection: sa.Connection, cluster: str, pause: Pause) -> None:
    switches = msgspec.json.encode(pause.switches).decode()
    write_state(connection, cluster, paused=pause.paused, paused_at=pause.at, pause_switches=switches)
