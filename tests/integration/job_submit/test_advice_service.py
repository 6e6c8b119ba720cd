"""The advice service's limits on connections and sizes, which hold before MUNGE is asked."""

import http.client
import json
import socket
from contextlib import ExitStack

import pytest

from tests.support.site import Site


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    with Site(advice={"port": address[1]}) as site:
        service = site.start("advise").wait_for("advising")
        assert "cannot listen on" in site.refusal("advise")
        yield address
        assert (service.stop(), service.log.count("\n")) == (0, 1)


def status_of(address, route="/v1/predict", body=b"", **headers):
    connection = http.client.HTTPConnection(*address, timeout=60)
    connection.request("POST", route, body, headers)
    response = connection.getresponse()
    assert list(json.load(response)) == ["error"]
    return response.status


def test_every_refusal_is_json(address):
    assert status_of(address, "/v2") == 404
    assert status_of(address, body=b"x" * 16384) == 401
    assert status_of(address, **{"Content-Length": "16385"}) == 413
    assert status_of(address, **{"Content-Length": "many"}) == 400


def test_idle_connections_make_way_and_are_closed_in_the_end(address):
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(300)]
        idle[-1].sendall(b"POST /v1/pre")
        assert status_of(address) == 401
        idle[-1].setblocking(False)
        with pytest.raises(BlockingIOError):
            idle[-1].recv(1)
        idle[-1].settimeout(60)
        assert idle[0].recv(1) == idle[-1].recv(1) == b""
