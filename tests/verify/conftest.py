from contextlib import nullcontext

import pytest

from circlefuse.api import comparing
from circlefuse.driver import runs
from circlefuse.testing.worker import shared_worker


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    for module in (comparing, runs):
        monkeypatch.setattr(module, "Worker", lambda: nullcontext(shared_worker()))
