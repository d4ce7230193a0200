import pytest

from tests.render.browser import chromium, chromium_path
from tests.render.jobs import late_job


@pytest.fixture(scope="module")
def browser():
    """For one module at a time: playwright's event loop would be in the way of the notebooks' own."""
    pytest.importorskip("playwright", reason="browser tests need `pip install playwright`")
    if not chromium_path():
        pytest.skip("browser tests need chromium on the PATH")
    with chromium() as started:
        yield started


@pytest.fixture(scope="session")
def late_traces(tmp_path_factory):
    return late_job(tmp_path_factory.mktemp("late"))


@pytest.fixture(scope="session")
def fixed_traces(tmp_path_factory):
    return late_job(tmp_path_factory.mktemp("fixed"), stall_ms=0.0)
