"""One model's outputs, or the result of one that does not promote, as another's data."""

import pytest

from trainflow.errors import TrainflowError

WRITES = "cd {{ output_dir }}; mkdir sub; echo {{ params.text }} | tee vocab.txt sub/merges.txt scratch.tmp step-1"
MAKER = {"command": WRITES, "params": {"text": "old"}, "outputs": ["*.txt"]}
LISTS = "cd {{ data.tokens }}; grep -r . | sort"


def test_the_outputs_of_a_models_latest_run_are_a_folder(lab):
    lab.train("tok", **MAKER)
    lab.train("tok", {"text": "new"})

    lab.train(data={"tokens": {"model": "tok"}}, command=LISTS)
    assert lab.output(rank=0) == "sub/merges.txt:new\nvocab.txt:new\n"
    lab.train(data={"tokens": {"model": "tok", "checkpoint": "latest", "include": "/vocab.*"}}, command=LISTS)
    assert lab.output(rank=0) == "vocab.txt:new\n"


def test_a_model_with_both_gives_its_result_unless_its_outputs_are_asked_for(lab):
    lab.train("tok", **MAKER, checkpoints={"pattern": "step-{step}"})
    data = {"result": {"model": "tok"}, "files": {"model": "tok", "outputs": True}}
    lab.train(data=data, command="basename {{ data.result }}; cat {{ data.files }}/vocab.txt")
    assert lab.output(rank=0) == "step-1\nold\n"


@pytest.mark.parametrize(
    ("maker", "said"),
    [
        (None, "model 'tok' has no checkpoint 'best' .*; train it first"),
        ({"command": "true"}, "left nothing to use in run .*; list its files in its 'outputs'"),
        (
            {**MAKER, "checkpoints": {"pattern": "step-{step}"}, "promote": "m"}
            | {"metrics": {"m": {"pattern": r"(\d)", "goal": "min"}}},
            "no checkpoint 'best' .*with 'promote'",
        ),
    ],
)
def test_a_model_with_nothing_to_give_is_refused_before_the_queue(lab, maker, said):
    if maker:
        lab.train("tok", **maker)
    with pytest.raises(TrainflowError, match=rf"model.yaml:\d+: data.tokens: .*{said}"):
        lab.stage(data={"tokens": {"model": "tok"}}, command="true")
