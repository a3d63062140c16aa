"""Fine-tunes DistilBERT with Hugging Face's Trainer, and knows nothing of the device.

    fine_tuning.py FOLDER [--no-dropout] [--resume]

It writes FOLDER/<rank>.json with the logs.
"""

import json
import os
import sys
from pathlib import Path

import transformers as hf

NAME, BATCH, STEPS, SAVED_AT = "distilbert/distilbert-base-uncased", 4, 10, 6
PRAISE, BLAME = ["great", "lovely", "superb"], ["awful", "dull", "poor"]


def examples(tokenizer, things):
    return [
        {**tokenizer(f"the {thing} was {word}", padding="max_length", max_length=8), "label": label}
        for thing in things
        for pair in zip(BLAME, PRAISE, strict=True)
        for label, word in enumerate(pair)
    ]


class Compilations(hf.TrainerCallback):
    def __init__(self):
        self.by_step = []

    def on_step_begin(self, *args, **kwargs):
        if metrics := sys.modules.get("torch_xla.debug.metrics"):
            self.by_step.append(metrics.counter_value("UncachedCompile"))

    on_train_end = on_step_begin


def accuracy(prediction):
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": right.mean(), "count": len(right)}


def fine_tune(folder, dropout, resume):
    hf.set_seed(0)
    options = {} if dropout else {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    model = hf.AutoModelForSequenceClassification.from_pretrained(NAME, **options)
    tokenizer, compilations = hf.AutoTokenizer.from_pretrained(NAME), Compilations()
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH // int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=STEPS,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps" if dropout and not resume else "no",
        save_steps=SAVED_AT,
        # Accelerate shuffles with another generator on this device.
        **({} if dropout else {"train_sampling_strategy": "sequential"}),
    )
    trainer = hf.Trainer(
        model,
        arguments,
        train_dataset=examples(tokenizer, ["film", "book"]),
        eval_dataset=examples(tokenizer, ["meal", "song", "play"])[:11],
        compute_metrics=accuracy,
        callbacks=[compilations],
    )
    trainer.train(str(Path(folder, f"checkpoint-{SAVED_AT}")) if resume else None)
    return {
        "device": next(model.parameters()).device.type,
        "log": trainer.state.log_history,
        "compilations": compilations.by_step,
    }


if __name__ == "__main__":
    folder = sys.argv[1]
    result = fine_tune(folder, "--no-dropout" not in sys.argv, "--resume" in sys.argv)
    Path(folder, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))
