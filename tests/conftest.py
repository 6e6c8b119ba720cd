import os
import time

import pytest
from hypothesis import settings

from feature_store.db.store import Store
from tests.support.cluster import RELEASES
from tests.support.postgres import Postgres
from tests.support.site import Site

os.environ["TZ"] = "UTC"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
time.tzset()
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")
# These mostly wait for real time limits. Started first, they leave the processors to the other tests meanwhile.
LONGEST = ("test_rescues", "test_guardian", "test_lending_v2", "test_late_sizing", "test_setup", "test_soft_time")


def lacks_root(item):
    return os.geteuid() and item.get_closest_marker("root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP") and not lacks_root(item):
        report.outcome, report.longrepr = "failed", f"skipped, which CI does not allow: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a cluster or a server, so one worker runs them all, for each release of Slurm."""
    items.sort(key=lambda item: item.path.parent.name != "slurm" or item.path.stem not in LONGEST)
    for item in items:
        release = getattr(item, "callspec", None) and item.callspec.params.get("release")
        item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{release}" if release else item.path.stem))
        if item.path.parent.name == "slurm":
            item.add_marker(pytest.mark.root)
        if lacks_root(item):
            item.add_marker(pytest.mark.skip("needs root"))


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    """Runs a file's tests on every release of Slurm."""
    return request.param


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(database_url):
    opened = Store(database_url)
    yield opened
    opened.close()


@pytest.fixture
def site():
    with Site() as empty:
        yield empty
