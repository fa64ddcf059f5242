import fsspec
import pytest

from trainflow.artifacts.sources import open_source
from trainflow.errors import TrainflowError
from trainflow.spec.keys.inputs import Dataset


class RefusingFileSystemDouble(fsspec.AbstractFileSystem):
    """Raises an error of its own type, as gcsfs does when it finds no credentials."""

    class Refusal(Exception):
        pass

    def find(self, *args, **kwargs):
        raise self.Refusal("no default credentials")


def test_an_error_of_any_fsspec_back_end_is_reported_with_the_address(lab):
    fsspec.register_implementation("refusing", RefusingFileSystemDouble, clobber=True)
    with pytest.raises(TrainflowError, match="refusing://bucket/data: no default credentials"):
        open_source(Dataset(source="refusing://bucket/data"), lab.credentials)
