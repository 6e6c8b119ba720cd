"""POST /v1/node-reports: takes what the nodes' agents send."""

import base64
import json
import pwd
import threading
import time
from functools import lru_cache

import falcon
import msgspec

from feature_store.db.clusters import local_cluster, names_with_history
from feature_store.db.node_reports import write_reports
from feature_store.db.store import Store
from feature_store.node_report import NodeReport, unpack_report
from feature_store.slurm import commands as slurm
from feature_store.units import HOUR, MINUTE
from job_submit.advice.http_server import THREADS
from job_submit.advice.munge import MungeError, unseal

ROUTE = "/v1/node-reports"
# However many nodes report, the service's other threads are left to users. Agents that are turned away try again.
AT_ONCE = THREADS // 2


class _Batch(msgspec.Struct):
    reports: list[str]


@lru_cache(maxsize=1)
def _slurm_settings(minute: int) -> dict[str, str]:
    return slurm.settings_if_reachable()


def _name_of(uid: int | None) -> str:
    try:
        return "" if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return ""


def _checked(text: str, now: float) -> NodeReport:
    report = unpack_report(base64.b64decode(text))
    if report.end_time > now + HOUR:
        raise ValueError(f"job {report.raw_job_id} ends in the future. Check the clock of {report.node}")
    return report


class ReportIntake:
    def __init__(self, store: Store, cluster_name: str | None, munge_socket: str | None) -> None:
        self._store, self._cluster_name, self._munge_socket = store, cluster_name, munge_socket
        self._places = threading.Semaphore(AT_ONCE)

    def on_post(self, req: falcon.Request, resp: falcon.Response) -> None:
        if not self._places.acquire(blocking=False):
            raise falcon.HTTPServiceUnavailable(description="the service is busy with other nodes' reports.")
        try:
            resp.text = json.dumps(self._take(self._opened(req.bounded_stream.read())))
        finally:
            self._places.release()

    def _opened(self, credential: bytes) -> _Batch:
        try:
            uid, payload = unseal(credential, self._munge_socket)
        except MungeError as error:
            raise falcon.HTTPUnauthorized(description=f"cannot tell who is reporting: {error}") from None
        if uid and _name_of(uid) != slurm.slurm_user(_slurm_settings(int(time.time() // MINUTE))):
            raise falcon.HTTPForbidden(description="only root or SlurmUser may report. Run the agent as root.")
        try:
            return msgspec.json.decode(payload, type=_Batch)
        except (ValueError, RecursionError) as error:
            raise falcon.HTTPBadRequest(description=f"the credential holds no list of reports: {error}.") from None

    def _take(self, batch: _Batch) -> dict[str, object]:
        """A bad report is refused alone, so that it cannot hold up the node's others."""
        owned, refused, now = [], [], time.time()
        for text in batch.reports:
            try:
                report = _checked(text, now)
            except ValueError as error:
                refused.append(str(error)[:200])
            else:
                owned.append((_name_of(report.uid), report))
        name = self._cluster_name = self._cluster_name or _slurm_settings(int(now // MINUTE)).get("ClusterName")
        with self._store.transaction() as connection:
            if not name and not names_with_history(connection):
                raise falcon.HTTPServiceUnavailable(description="the service does not know its cluster. Set `cluster`.")
            return {"stored": write_reports(connection, local_cluster(connection, name), owned), "refused": refused}
