import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.distributed


def test_fit_on_two_devices_matches_single_device_loss_and_gradients():
    script = Path(__file__).with_name("check_mirrored_strategy.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
