"""Any text reaches every rank intact, under every launcher."""

import json

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.beds import FRAMEWORKS
from tests.spec.test_quoting import ANY_TEXT

PROGRAM = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['JOINED']]))"
LAUNCHERS = [
    *("ranks", "torchrun", "ascend", "nodes", "script", "jax", "tensorflow"),
    pytest.param("mpi", marks=pytest.mark.services),
    *(pytest.param(name, marks=pytest.mark.frameworks) for name in ("msrun", "accelerate")),
]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@settings(max_examples=2, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(texts=st.lists(ANY_TEXT, min_size=30, max_size=30))
def test_any_text_arrives_intact(lab, launcher, texts):
    devices = {"hccn_conf": str(lab.write("hccn.conf", "address_0=192.0.2.1\n"))} if launcher == "ascend" else {}
    lab.train(
        given={"texts": texts},
        params={"texts": []},
        program=PROGRAM,
        setup=[f'export PATH="{FRAMEWORKS}:$PATH"'] if launcher in ("msrun", "accelerate") else [],
        command='python3 train.py {{ params.texts }} {% for text in params.texts %}"<{{ text }}>" {% endfor %}',
        env={"JOINED": "{{ params.texts | join('|') }}"},
        launcher={"type": launcher, **devices},
    )
    assert json.loads(lab.output(rank=0)) == [[*texts, *(f"<{text}>" for text in texts)], "|".join(texts)]
