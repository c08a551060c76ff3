"""`--replicas` and `--workers` on two Ray nodes, one of which is killed midway. See on_two_nodes.py."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import pytest
from served import save_byte_model

# A network with loopback alone, and processes that all end with the first.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_a_killed_node_loses_no_row_and_no_request(tmp_path):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    if not which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("Ray is only run in a network namespace, and none can be made here")
    script, folder = Path(__file__).with_name("on_two_nodes.py"), save_byte_model(tmp_path / "model")
    subprocess.run([*ISOLATED, sys.executable, script, folder, tmp_path], check=True, timeout=600)
