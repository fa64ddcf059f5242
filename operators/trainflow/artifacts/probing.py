"""Finds out whether a cluster's nodes can use object storage themselves."""

import uuid

from trainflow.agent import files
from trainflow.agent.serve import storage
from trainflow.agent.serve.direct.transfers import Transfers
from trainflow.artifacts import sending
from trainflow.artifacts.direct import network_of
from trainflow.artifacts.sources import Source
from trainflow.artifacts.store import Store
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.remote import Remote


def check_writing(remote: Remote, cluster: Cluster, store: Store) -> bool:
    """Has the node write a file to the store. Returns False if that goes through the worker anyway."""
    name = f".probe-{uuid.uuid4().hex}"
    if not ((target := store.s3_folder(name)) and (network := network_of(cluster, target.verify))):
        return False
    folder = f"{cluster.root}/{name}"
    remote.write(f"{folder}/probe", "probe")
    try:
        sending.send(remote, network, folder, remote.call(storage.survey, folder), target, lambda size: None)
    finally:
        remote.call(files.remove, folder)
    store.remove(f"{name}/probe")
    return True


def check_reading(remote: Remote, source: Source) -> bool:
    """Has the node read the first byte of a file. Returns False if the source goes through the worker anyway."""
    links, network = source.links, source.network
    if not (links and network and (file := next((each for each in source.files if links.covers(each)), None))):
        return False
    with remote.open(Transfers, network) as node:
        node.link({file.path: links.url(file)})
        return node.answers(file.path)
