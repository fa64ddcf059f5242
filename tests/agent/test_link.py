import queue
import uuid

from trainflow.agent.job import link


def test_only_a_node_with_the_attempts_token_can_join_its_leader():
    job, joined = uuid.uuid4().hex, queue.SimpleQueue()
    link.listen(job, "right", "127.0.0.1", joined.put)

    assert link.connect(job, "wrong", ["127.0.0.1"]) is None
    with link.connect(job, "right", ["127.0.0.1"]) as node, joined.get(timeout=60) as leader:
        assert leader.getpeername() == node.getsockname()
    assert joined.empty()
