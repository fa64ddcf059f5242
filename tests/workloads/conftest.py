import pytest

from trainflow.backends import close_backends


@pytest.fixture
def namespace(lab, kubernetes_bed):
    """Not the shared one: these pods run as root, and would leave folders that another test's user cannot write."""
    with kubernetes_bed.namespace() as namespace:
        lab.cluster(namespace.cluster(), namespace.connection)
        yield namespace
        close_backends()
