"""What goes into a run: code, datasets and secrets."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from trainflow.spec.keys.fields import Line, Lines, Section, Size, checked, matching


def _refuse_password(address: str) -> None:
    if re.match(r"https?://[^/@]*:[^/@]*@", address):
        raise ValueError(
            "the address holds a password; use a 'connection' for data, and SSH or a credential helper for git"
        )


Sha256 = Annotated[
    Line, matching(r"[0-9a-fA-F]{64}", "give the 64 digits that sha256sum prints"), AfterValidator(str.lower)
]


# The frozen configuration is stored with the run, for anyone who may see that.
Address = Annotated[Line, checked(_refuse_password)]


class Code(Section):
    short = "path"

    path: Line | None = None
    git: Address | None = None
    ref: Annotated[Line, matching(r"[^-\s]\S*", "give a branch, tag or commit")] | None = None
    exclude: Lines = ()
    max_size: Size = 256 << 20
    archive_in_output: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.path or self.git):
            raise ValueError("give 'path' or 'git'")
        if self.ref and not self.git:
            raise ValueError("'ref' needs 'git', the repository's address or folder")
        return self


class Dataset(Section):
    short = "source"

    source: Address | None = None
    connection: Line | None = None
    include: Lines = ()
    extract: bool = False
    sha256: Sha256 | None = None
    scratch: bool = False
    optional: bool = False
    in_place: bool = False
    model: Line | None = None
    checkpoint: Line = "best"

    @model_validator(mode="before")
    @classmethod
    def _blank_source(cls, value: object) -> object:
        # An optional dataset often takes its source from a param that defaults to nothing.
        return {**value, "source": None} if isinstance(value, dict) and value.get("source") == "" else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.source and self.model) or not (self.source or self.model or self.optional):
            raise ValueError("give either 'source' or 'model'")
        if self.in_place and (self.extract or self.connection or self.model):
            raise ValueError("in_place data is used as it lies; remove 'extract', 'connection' and 'model'")
        if self.in_place and self.source and not self.source.startswith("/"):
            raise ValueError(f"in_place needs an absolute path on the cluster, not '{self.source}'")
        return self


class Secret(Section):
    variable: Line | None = None
    connection: Line | None = None
    field: Line = "password"

    @model_validator(mode="before")
    @classmethod
    def _refuse_text(cls, value: object) -> object:
        # Said here because the usual message would repeat the value.
        if isinstance(value, str):
            raise ValueError("a secret is named, not written; give {variable: KEY} or {connection: ID, field: NAME}")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.variable) == bool(self.connection):
            raise ValueError("give either 'variable' or 'connection'")
        return self
