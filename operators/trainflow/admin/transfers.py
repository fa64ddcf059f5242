"""`doctor` for a cluster with direct transfers: whether its nodes reach the models' stores and datasets."""

import functools
from collections.abc import Iterator, Sequence

from trainflow.agent.processes import in_parallel
from trainflow.artifacts.probing import check_reading, check_writing
from trainflow.artifacts.sources import open_source
from trainflow.artifacts.store import open_store
from trainflow.backends.base import Caveat, Check
from trainflow.spec.config import Config
from trainflow.spec.hiding import hide
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.inputs import Dataset
from trainflow.spec.keys.results import StoreAddress
from trainflow.transport.credentials import Credentials
from trainflow.transport.remote import Remote


def checks(
    cluster: Cluster, remotes: Sequence[Remote], models: Sequence[Config], credentials: Credentials
) -> Iterator[Check]:
    def store(address: StoreAddress) -> str:
        opened = open_store(address, credentials)
        if not all(in_parallel(lambda remote: check_writing(remote, cluster, opened), remotes)):
            raise Caveat("it is no bucket, so checkpoints pass through the worker")
        return "the nodes can write to it"

    def data(dataset: Dataset) -> str:
        source = open_source(dataset, credentials).for_cluster(cluster)
        if not all(in_parallel(lambda remote: check_reading(remote, source), remotes)):
            raise Caveat("it passes through the worker")
        return "the nodes can read it"

    def nothing() -> str:
        raise Caveat("no model names this cluster, so there is no storage to try")

    if not models:
        yield "direct transfers", nothing
    for address in dict.fromkeys(config.store for config in models):
        yield f"store {address.url}", functools.partial(store, address)
    datasets = {each.source: each for config in models for each in config.model.data.values() if each.source}
    for source, dataset in datasets.items():
        if source.startswith(("s3://", "hf://")) and "<" not in source:  # As a param's stand-in has.
            yield f"data {hide(source)}", functools.partial(data, dataset)
