from contextlib import nullcontext

import pytest

from circlefuse.api import editing
from circlefuse.driver import differences
from circlefuse.testing.worker import shared_worker


@pytest.fixture(autouse=True)
def _one_worker(monkeypatch):
    """Starting one takes longer than most of these tests."""
    for module in (editing, differences):
        monkeypatch.setattr(module, "Worker", lambda: nullcontext(shared_worker()))
