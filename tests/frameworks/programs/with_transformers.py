"""The Trainer with load_best_model_at_end, finding its own last checkpoint, and a final save_model."""

import sys

import torch
from task import BATCH, EPOCHS, INPUTS, RATE, TRAINING, VALIDATION, args, loss_of, torch_model
from transformers import PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Config(PretrainedConfig):
    model_type = "linear"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.map = torch_model()
        self.post_init()

    def forward(self, inputs, labels=None):
        logits = self.map(inputs)
        return {"loss": None if labels is None else torch.nn.functional.mse_loss(logits, labels), "logits": logits}


if args.score:
    print(loss_of(Model.from_pretrained(args.score)(torch.tensor(INPUTS))["logits"].detach()))
    sys.exit()

arguments = TrainingArguments(
    args.output,
    num_train_epochs=EPOCHS,
    learning_rate=RATE,
    lr_scheduler_type="constant",
    per_device_train_batch_size=BATCH,
    eval_strategy="epoch",
    save_strategy="epoch",
    logging_strategy="epoch",
    save_total_limit=3,
    load_best_model_at_end=True,
    report_to="tensorboard",
    use_cpu=True,
    disable_tqdm=True,
)
training, validation = (
    [{"inputs": row, "labels": label} for row, label in zip(INPUTS, table, strict=True)]
    for table in (TRAINING, VALIDATION)
)
trainer = Trainer(Model(Config()), arguments, train_dataset=training, eval_dataset=validation)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
trainer.save_model()
