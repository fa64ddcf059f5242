"""A model or dataset on the Hugging Face Hub, at one commit."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from trainflow.agent import files
from trainflow.artifacts import objects
from trainflow.artifacts.patterns import rules, split_glob
from trainflow.artifacts.sources.base import Links, Listing, Missing, Source, SourceFile, checked_path
from trainflow.artifacts.sources.web import chunks_of
from trainflow.errors import TrainflowError, Unreachable
from trainflow.spec.hiding import hide
from trainflow.transport.credentials import Connection


def is_on_the_hub(address: str) -> bool:
    """The Hub's buckets have no commits, and are read like any other."""
    return address.startswith("hf://") and not address.startswith("hf://buckets/")


def on_the_hub(address: str, connection: Connection | None, include: Sequence[str]) -> Source:
    """Its `address` names the commit, so staging that again gives the same files."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise TrainflowError(
            "hf:// addresses need the extra 'hf': pip install 'airflow-provider-trainflow[hf]'"
        ) from None

    extra, (url, glob) = connection.extra if connection else {}, split_glob(address)
    token = (connection and connection.password) or extra.get("token") or hub.get_token()
    endpoint = extra.get("endpoint")
    api = hub.HfApi(endpoint=endpoint, token=token)
    with _explained(address):
        place = hub.parse_hf_uri(url.rstrip("/"))
        repository, kind, inside = place.id, place.type, place.path_in_repo
        commit = api.repo_info(repository, repo_type=kind, revision=place.revision).sha
        tree = api.list_repo_tree(repository, repo_type=kind, revision=commit, recursive=True)
        found = [
            each for each in tree if isinstance(each, hub.RepoFile) and f"{each.path}/".startswith(_within(inside))
        ]
    if not found:
        raise Missing(f"{address} does not exist at commit {commit}; check the path")
    single = [each.path for each in found] == [inside]
    prefix, selection = _within(posixpath.dirname(inside) if single else inside), rules(glob, include)
    listed = Listing(
        SourceFile(checked_path(path, each.path), each.size, each.blob_id, each.lfs.sha256 if each.lfs else None)
        for each in found
        if files.selected(path := each.path.removeprefix(prefix), selection) or single
    )
    headers = {"authorization": f"Bearer {token}"} if token else {}

    def url_of(file: SourceFile) -> str:
        return hub.hf_hub_url(repository, prefix + file.path, repo_type=kind, revision=commit, endpoint=endpoint)

    def link(file: SourceFile) -> str:
        with _explained(address):
            return hub.get_hf_file_metadata(url_of(file), token=token, endpoint=endpoint).location

    @functools.cache
    def needs_no_token() -> bool:
        """The Hub signs links to its large files. A mirror may not."""
        large = next(file for file in listed if file.sha256)
        return not token or urlsplit(link(large)).netloc != urlsplit(url_of(large)).netloc

    def read(file: SourceFile) -> Iterator[bytes]:
        return chunks_of(url_of(file), headers)

    links = Links(link, covers=lambda file: bool(file.sha256) and needs_no_token())
    pinned = f"hf://{f'{kind}s/' * (kind != 'model')}{repository}@{commit}/{inside}".rstrip("/") + address[len(url) :]
    return Source(pinned, listed, read, include, single, over_network=True, links=links, commit=commit)


def _within(folder: str) -> str:
    return f"{folder}/" if folder else ""


@contextlib.contextmanager
def _explained(address: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        cure = "accept its terms on the Hub, and give a token as the password of its 'connection'"
        raise TrainflowError(f"{address} is gated; {cure}") from None
    except errors.RevisionNotFoundError:
        raise TrainflowError(f"{address} has no such branch, tag or commit; correct what follows the '@'") from None
    except errors.HfHubHTTPError as error:
        answer = f"{address}: the Hub answered {(status := error.response.status_code)}"
        if objects.is_passing_status(status):
            raise Unreachable(answer) from None
        cure = "check the name; a dataset's starts with hf://datasets/, and a private one needs a 'connection'"
        raise (Missing if status == 404 else TrainflowError)(f"{answer}; {cure}") from None
    except ValueError as error:
        raise TrainflowError(
            f"{error}; write hf://OWNER/NAME or hf://datasets/OWNER/NAME, with @REVISION if wanted"
        ) from None
    except Exception as error:  # Its HTTP library differs between versions.
        raise Unreachable(f"cannot reach the Hub for {address}: {hide(str(error))}") from None
