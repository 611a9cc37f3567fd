"""DTensor and DDP, in two processes on loopback."""

import os
import sys
from pathlib import Path

import pytest

from helpers import ROOT, run_python
from torch_cases import torch


@pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")
def test_two_ranks(tmp_path):
    import torch_ranks

    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    printed = run_python(Path(torch_ranks.__file__), tmp_path / "meeting", env=env)
    passed = [word for word in printed.split() if word.startswith("check_")]  # Gloo prints too
    assert passed == [name for name in vars(torch_ranks) if name.startswith("check_")]
