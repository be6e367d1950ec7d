import subprocess

import pytest

from tests.support.config import ROOT
from tests.support.extras import program


@pytest.mark.slow
@pytest.mark.extra("verl")
def test_losses_estimators_and_scorers_agree_with_verls_own():
    """They run in a Python of their own, since the other tests show that verl need not be installed."""
    command = [program("verl"), "-m", "pytest", "-q", "--tb=short", "tests/algo/beside_verl.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
