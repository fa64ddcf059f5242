"""Every kind of file that shows its end is refused when cut at any byte, and none is ever unpickled."""

import io
import json
import pickle
import tarfile
import zipfile

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import save as safetensors_bytes

from trainflow.agent.checkpoints.reading import scores
from trainflow.agent.checkpoints.reading.probes import probe

STATE = {"1": torch.ones(3), "half": torch.ones(5, dtype=torch.bfloat16), "count": torch.tensor(7), "note": "a.b."}


def written_by(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def tar_of_weights(file):
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        (entry := tarfile.TarInfo("weights")).size = 8704  # Fills the record, so that no padding follows the end.
        archive.addfile(entry, io.BytesIO(b"w" * entry.size))


FILES = {
    "zipped.pt": written_by(lambda file: torch.save(STATE, file)),
    "optimizer.bin": written_by(lambda file: torch.save(STATE, file)),
    "unzipped.pth": written_by(lambda file: torch.save(STATE, file, _use_new_zipfile_serialization=False)),
    "protocol4.pt": written_by(
        lambda file: torch.save(STATE, file, pickle_protocol=4, _use_new_zipfile_serialization=False)
    ),
    "model.safetensors": safetensors_bytes({"w": torch.ones(9)}),
    "state.pkl": pickle.dumps({"step": 3, "text": "a.b.c.", "values": [0.5] * 9}),
    "weights.npy": written_by(lambda file: np.save(file, np.ones((3, 4)))),
    "weights.npz": written_by(lambda file: np.savez(file, w=np.ones(3))),
    "model.nemo": written_by(tar_of_weights),
    "flax_model.msgpack": msgspec.msgpack.encode(
        {
            "params": {"w": msgspec.msgpack.Ext(1, b"w" * 300)},
            "step": 70000,
            "rates": [0.5, -3, None] * 9,
            "n": "x" * 40,
        }
    ),
    "state.json": json.dumps({"a": [1.5, -2e-7, True, None], "b": {"c": "x, y"}, "d": float("-inf")}).encode(),
}


def is_whole(folder, name, content):
    (folder / name).write_bytes(content)
    return probe(str(folder), [name])[name].whole


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_whole_only_with_its_last_byte(tmp_path, name):
    content = FILES[name]
    lengths = range(0, len(content) + 1, 1 if len(content) < 4000 else 64)
    assert [length for length in lengths if is_whole(tmp_path, name, content[:length])] == [len(content)]


@pytest.mark.parametrize("content", [b'{"a": 1}\n{"a": 2}\n', b"{'python': 'repr'}", b"plain text"])
def test_other_text_under_a_json_suffix_is_not_called_cut(tmp_path, content):
    assert is_whole(tmp_path, "log.json", content)


def test_a_torch_archive_that_was_closed_after_an_interruption_is_not_whole(tmp_path):
    def without_the_last_tensor(file):
        with zipfile.ZipFile(io.BytesIO(FILES["zipped.pt"])) as whole, zipfile.ZipFile(file, "w") as part:
            for name in whole.namelist():
                if not name.endswith("/data/2"):
                    part.writestr(name, whole.read(name))

    assert not is_whole(tmp_path, "last.pt", written_by(without_the_last_tensor))


def test_nothing_that_a_checkpoint_names_is_run_while_its_scores_are_read(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    ranking = {"monitor": "acc", "best_k_models": {"/x/a.ckpt": torch.tensor([0.0, 0.75])[1], "/x/b.ckpt": 0.5}}
    state = {"trap": Trap(), "callbacks": {"ModelCheckpoint{'monitor': 'acc', 'mode': 'max'}": ranking}}
    torch.save(state, tmp_path / "a.ckpt")
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(Trap()))

    assert all(found.whole for found in probe(str(tmp_path), ["a.ckpt", "old.pt", "plain.pkl"]).values())
    assert scores.read(str(tmp_path), ["a.ckpt"])["a.ckpt"] == [
        ("/x/a.ckpt", {"acc": 0.75}, "acc", "max"),
        ("/x/b.ckpt", {"acc": 0.5}, "acc", "max"),
    ]
    assert not (tmp_path / "sprung").exists()
