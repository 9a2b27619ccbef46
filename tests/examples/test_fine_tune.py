import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/fine_tune/fine_tune.py"


@pytest.mark.granite
def test_the_held_out_loss_falls(tmp_path):
    command = [sys.executable, SCRIPT, tmp_path, "--steps", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"Held-out loss \w+: (\S+)", done.stdout))
    assert after < before
    assert (tmp_path / "adapter_model.safetensors").is_file()
