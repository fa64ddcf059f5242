"""Shaped like the scripts in Transformers' examples: its own options, and its own files of results."""

import torch
from transformers import BertConfig, BertForSequenceClassification, HfArgumentParser, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
torch.manual_seed(0)
config = BertConfig(vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16)
rows = [{"input_ids": [1, 2 + number % 2, 4], "labels": number % 2} for number in range(64)]
trainer = Trainer(BertForSequenceClassification(config), args, train_dataset=rows, eval_dataset=rows)
result = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("train", result.metrics)
trainer.save_state()
trainer.save_metrics("eval", trainer.evaluate())
