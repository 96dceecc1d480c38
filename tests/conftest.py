"""Settings and fixtures for the whole suite."""

import contextlib
import os

import jax
import pytest
from hypothesis import settings

# Tests are tiny, so nearly all of their time is compilation. Subprocesses inherit this.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    """Keep the suite away from the user's data and compilation caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LIPJAX_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture
def counting_compilations():
    """Return a context manager that yields the list of what XLA compiles inside it."""

    @contextlib.contextmanager
    def counting():
        compiled = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                compiled.append(details)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield compiled
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return counting
