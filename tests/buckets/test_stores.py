"""Runs `scenarios.py` where loopback is the only network, since cloud clients try real addresses unasked."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import without_network
from object_stores import SERVERS


@pytest.mark.parametrize("scheme", SERVERS)
def test_checkpoints_and_data_in_a_real_server(scheme, tmp_path):
    SERVERS[scheme].require()
    scenarios = Path(__file__).with_name("scenarios.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        scenarios,
        "-k",
        f"[{scheme}",
        f"--basetemp={tmp_path}/t",
    ]
    done = subprocess.run([*without_network(), *command], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
