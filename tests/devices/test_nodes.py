"""Two nodes, as two network namespaces whose own host names resolve to loopback, without GLOO_SOCKET_IFNAME."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, TORCHRUN, assert_same_run, launch, script

pytestmark = pytest.mark.slow
TWO_NODES = ["bash", ROOT / "tests/devices/standins/two_nodes.sh"]


@pytest.fixture(scope="module", autouse=True)
def namespaces():
    probe = "unshare --net --uts --mount ip link add cable0 type veth peer name cable1"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("making network namespaces needs Linux, root and iproute2")


def test_each_nodes_own_name_is_loopback():
    output = launch(*TWO_NODES, "sh", "-c", 'echo $(getent hosts "$(hostname)") $GLOO_SOCKET_IFNAME', timeout=60)
    assert sorted(output.splitlines()) == ["127.0.1.1 node0", "127.0.1.1 node1"]


@pytest.mark.parametrize(
    "launcher",
    [
        [*TORCHRUN, "--nnodes", 2, "--node_rank", "NODE", "--master_addr", "10.0.0.1", *script("skeleton")],
        [sys.executable, *script("skeleton"), "--world_size", 2, "--rank_id", "NODE", "--ip", "10.0.0.1"],
        [sys.executable, *script("skeleton"), "--world_size", 2, "--rank_id", "NODE", "--ip", "node0"],
    ],
    ids=["torchrun", "address", "name"],
)
def test_two_nodes_equal_two_local_processes(launcher, tiny, finished):
    output = launch(*TWO_NODES, *launcher, *tiny["skeleton"], "--work_dir", "run", timeout=120)
    assert output.count("2 processes over") == 1
    assert_same_run(Path("run"), finished("skeleton", "--nprocs", 2))
