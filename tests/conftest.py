import subprocess
import sys
from pathlib import Path

import pytest

from circlefuse.testing import reseed

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _same_numbers_in_every_order():
    reseed()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run the command line in a process of its own, in the test's folder."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "circlefuse", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", errors="replace")
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
