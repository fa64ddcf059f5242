"""The fine-tuning example, through Airflow. It downloads its pretrained model."""

import csv
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.beds import REPOSITORY, eventually
from tests.lab import rank_processes
from trainflow.agent import processes

pytestmark = pytest.mark.frameworks


def test_it_is_killed_and_resumed_and_the_promoted_model_has_the_recorded_scores(airflow_lab):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    lab = airflow_lab
    shutil.copy(REPOSITORY / "configs/models/finetune.yaml", lab.configs / "models")
    (lab.folder / "examples").symlink_to(REPOSITORY / "examples")

    with ThreadPoolExecutor() as pool:
        running = pool.submit(lab.cli, "run", "finetune", "--json")
        begun = eventually(lambda: next(lab.home.glob("clusters/local/runs/*/output/checkpoint-20"), None), 300)
        processes.send(rank_processes(begun.parent.parent.name, 0), signal.SIGKILL)
        record = json.loads(running.result().stdout)

    assert ([attempt["cause"] for attempt in record["attempts"]], record["warnings"]) == (["killed", "completed"], [])
    assert record["attempts"][1]["resumed_from"].endswith(("checkpoint-15", "checkpoint-20"))
    best = json.loads((lab.store / "finetune/best.json").read_text())["result"]["path"]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(best), AutoTokenizer.from_pretrained(best)
    rows = list(csv.DictReader((REPOSITORY / "examples/data/topics.csv").read_text().splitlines()))[::4]
    labels = torch.tensor([sorted(model.config.id2label.values()).index(row["label"]) for row in rows])
    found = model(**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt"), labels=labels)
    scores = {"loss": found.loss.item(), "accuracy": (found.logits.argmax(1) == labels).float().mean().item()}
    assert scores == pytest.approx(record["metrics"], abs=1e-4)
    assert (record["checkpoint"]["name"], record["result"]["name"]) == ("checkpoint-30", "")
