"""Lists and reads what is to be staged: local files, object stores, the Hugging Face Hub and HTTP."""

from trainflow.artifacts.sources.base import Links, Missing, Source, SourceFile, in_memory
from trainflow.artifacts.sources.buckets import in_bucket
from trainflow.artifacts.sources.hub import is_on_the_hub, on_the_hub
from trainflow.artifacts.sources.local import on_this_machine
from trainflow.artifacts.sources.web import on_the_web
from trainflow.spec.keys.inputs import Dataset
from trainflow.transport.credentials import Credentials

__all__ = ["Links", "Missing", "Source", "SourceFile", "in_memory", "open_source"]


def open_source(dataset: Dataset, credentials: Credentials) -> Source:
    if not dataset.source:
        raise Missing("no source was given")
    address = dataset.source.removeprefix("file://")
    connection = credentials.connection(dataset.connection) if dataset.connection else None
    if address.startswith(("http://", "https://")):
        source = on_the_web(address, connection, dataset.sha256)
    elif is_on_the_hub(address):
        source = on_the_hub(address, connection, dataset.include)
    elif "://" in address:
        source = in_bucket(address, connection, dataset.include)
    else:
        source = on_this_machine(address, dataset.include)
    if all(file.size == 0 for file in source.files):
        matching = f" that match {', '.join(dataset.include)}" if dataset.include else ""
        raise Missing(f"{source.address} is empty: it has no files with content{matching}")
    return source
