"""Fine-tunes a pretrained encoder to classify sentences, with the Hugging Face Trainer."""

import argparse
import csv

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True, help="a CSV file with the columns label and text")
parser.add_argument("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--output", required=True)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--resume", help="a checkpoint of this run to go on from")
args = parser.parse_args()

set_seed(0)
with open(args.data, encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
labels = sorted({row["label"] for row in rows})
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(args.model, id2label=dict(enumerate(labels)))
examples = [{**tokenizer(row["text"], truncation=True), "label": labels.index(row["label"])} for row in rows]


def accuracy(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(-1) == evaluation.label_ids).mean()}


trainer = Trainer(
    model,
    TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        learning_rate=args.learning_rate,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=[example for number, example in enumerate(examples) if number % 4],
    eval_dataset=examples[::4],
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model()
