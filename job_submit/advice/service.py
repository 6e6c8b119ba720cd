"""`slurmfit advise`: predict, explain and report over HTTP, each for the caller's own jobs only."""

import json
import pwd
import threading
from typing import Any
from wsgiref.types import WSGIApplication

import falcon
import msgspec
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from feature_store.db.clusters import local_cluster
from feature_store.db.store import Store, StoreError
from feature_store.errors import SlurmfitError
from job_submit.advice.munge import MungeError, unseal
from job_submit.advice.prediction import predict_job
from job_submit.config.loading import Config
from job_submit.reports.explanation import explain_job
from job_submit.state.problem_log import log

ROUTES = ("/v1/predict", "/v1/explain", "/v1/report")


def advice_app(config: Config, store: Store, cluster_name: str | None) -> WSGIApplication:
    settings, limiter = config.settings.advice, MovingWindowRateLimiter(MemoryStorage())
    rate = RateLimitItemPerMinute(settings.requests_per_minute)
    reporting = threading.Lock()

    def report(job_id: str, user: str) -> bytes:
        """Only the figures: the caller's own process draws the pages."""
        from job_submit.reports.job_report import report_job

        # Reports that waited here for their turn would hold the threads that predict needs.
        if not reporting.acquire(blocking=False):
            raise falcon.HTTPServiceUnavailable(
                description="the service is busy with other reports. Try again later.", retry_after=1
            )
        try:
            with store.transaction() as connection:
                cluster = local_cluster(connection, cluster_name)
                return msgspec.json.encode(report_job(connection, config.settings, cluster, job_id, owner=user))
        finally:
            reporting.release()

    def answer(req: falcon.Request, resp: falcon.Response, **kwargs: Any) -> None:
        if req.method != "POST" or req.path not in ROUTES:
            raise falcon.HTTPNotFound(description=f"the routes for users are POST {', '.join(ROUTES)}.")
        try:
            uid, payload = unseal(req.bounded_stream.read(), settings.munge_socket)
            user = pwd.getpwuid(uid).pw_name
        except (MungeError, KeyError) as error:
            raise falcon.HTTPUnauthorized(description=f"cannot tell who is asking: {error}") from None
        if not limiter.hit(rate, user):
            raise falcon.HTTPTooManyRequests(
                description=f"the limit is {rate.amount} requests a minute. Wait a little."
            )
        try:
            fields = dict(json.loads(payload))
        except (ValueError, TypeError, RecursionError):
            raise falcon.HTTPBadRequest(description="the credential must hold a JSON object.") from None
        if req.path == "/v1/explain":
            resp.text = json.dumps(explain_job(store, cluster_name, str(fields.get("job_id")), owner=user))
        elif req.path == "/v1/report":
            resp.data = report(str(fields.get("job_id")), user)
        else:
            resp.text = json.dumps(predict_job(store, config, cluster_name, user, fields))

    app = falcon.App()
    app.add_sink(answer)
    app.add_error_handler((Exception, falcon.HTTPError), _refuse)
    return app


def _refuse(req: falcon.Request, resp: falcon.Response, error: Exception, params: Any) -> None:
    if isinstance(error, falcon.HTTPError):
        resp.status, message = error.status, error.description
        resp.set_headers(error.headers or {})
    elif isinstance(error, StoreError):
        log.error("%s", error)
        resp.status, message = falcon.HTTP_SERVICE_UNAVAILABLE, "the store is down. Try again later."
    elif isinstance(error, SlurmfitError):
        resp.status, message = falcon.HTTP_UNPROCESSABLE_ENTITY, str(error)
    else:
        log.error("could not answer a request: %r", error)
        resp.status, message = falcon.HTTP_INTERNAL_SERVER_ERROR, "the service failed. Tell your admin."
    resp.text = json.dumps({"error": message})
