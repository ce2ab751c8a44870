import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _asked_for():
    if not os.environ.get("RESCIND_TEST_HELM"):
        pytest.skip("`make test-helm` runs this, and fetches helm, kube-apiserver, etcd and docker-compose")
