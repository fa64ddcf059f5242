import contextlib

import pytest

from tests.workloads.inspector import Inspector


@pytest.fixture(scope="module")
def inspector():
    with contextlib.closing(Inspector()) as inspector:
        yield inspector
