import os

import pytest
import ray
from ray.cluster_utils import Cluster

from spacecodec.ray import RayVectorEnv
from tests.vector.conftest import factory

STORE_BYTES = 100 << 20

if "SPACECODEC_LOCAL_RAY" not in os.environ:
    raise pytest.UsageError("These tests start Ray: run them with `make test-ray`, which keeps it on this machine.")


@pytest.fixture(scope="module")
def cluster():
    """Two nodes. Only the second has the resource "far"."""
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=4, object_store_memory=STORE_BYTES, include_dashboard=False)
        cluster.add_node(num_cpus=4, object_store_memory=STORE_BYTES, resources={"far": 4})
        ray.init(address=cluster.address)
        cluster.wait_for_nodes()
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def make(cluster):
    options = {"scheduling_strategy": "SPREAD", "num_cpus": 1}
    with factory(RayVectorEnv, num_actors=2, actor_options=options) as make:
        yield make
