import ast
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples/small_decoder"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = (line.split(": ") for line in done.stdout.splitlines())
    return {name: ast.literal_eval(value) for name, value in lines}


@pytest.mark.slow
def test_two_balanced_ranks_give_one_ranks_tokens():
    one = run("decoder.py", "one_rank.yaml")
    two = run(*TORCHRUN, "--nproc-per-node", "2", "decoder.py", "two_ranks.yaml")
    assert one["tokens"] == two["tokens"]
    assert len(set(one["tokens"])) > 8
    assert two["placement"] != [0, 1, 2, 3, 4, 4, 5, 6, 7, 0]  # experts have moved
