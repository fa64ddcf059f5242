"""Pre-trains a tiny BERT from random weights as a masked language model, with the Hugging Face Trainer."""

import argparse
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BertConfig,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path, required=True, help="one sentence on each line")
parser.add_argument("--output", required=True)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--learning-rate", type=float, default=0.003)
parser.add_argument("--resume", help="a checkpoint of this run to go on from")
args = parser.parse_args()


class PrintLoss(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            print(f"step {state.global_step} loss {float(logs['loss']):.4f}")


torch.set_num_threads(1)
set_seed(0)
sentences = [line for line in args.text.read_text().splitlines() if line.strip()]
words = ["[PAD]", "[UNK]", "[MASK]", *sorted({word for line in sentences for word in line.split()})]
splitter = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=splitter, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]"
)

config = BertConfig(
    vocab_size=len(words),
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=128,
    max_position_embeddings=32,
)
trainer = Trainer(
    model=BertForMaskedLM(config),
    args=TrainingArguments(
        args.output,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        average_tokens_across_devices=False,  # BERT takes its own mean, which this would multiply by the ranks.
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        per_device_train_batch_size=12,
        logging_steps=20,
        save_steps=100,
        save_total_limit=2,
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=[tokenizer(line, truncation=True, max_length=32) for line in sentences],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.25),
    processing_class=tokenizer,
    callbacks=[PrintLoss()],
)
trainer.remove_callback(PrinterCallback)
trainer.train(resume_from_checkpoint=args.resume)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
