import pytest

from trainflow.errors import ConfigError


@pytest.mark.parametrize("unset", [{"ssh": 0}, {"ssh": "n"}, {"stop_workers": False}, {"args": []}, {"program": None}])
def test_another_launchers_key_is_allowed_while_it_is_unset(lab, unset):
    assert lab.resolve(command="true", launcher={"type": "ranks", **unset}).model.launcher.type == "ranks"


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        ({"program": "off"}, "'program' belongs to the torchrun or msrun or mpi launcher, not to ranks"),
        ({"worker_resources": {}}, "'worker_resources' belongs to the nodes launcher"),
        ({"program": ""}, "launcher.program: '' will not do"),
        ({"type": "nodes", "worker_resources": {"memry": "1G"}}, "did you mean 'memory'"),
        ("", "choose from ascend, mpi"),
    ],
)
def test_a_wrong_launcher_key_is_named_with_its_cure(lab, launcher, message):
    with pytest.raises(ConfigError, match=message):
        lab.resolve(command="true", launcher=launcher)
