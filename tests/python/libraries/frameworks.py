"""Trains a tiny model as each library's users do, and writes the device and the losses as JSON.

    frameworks.py FILE CASE [OPTION=VALUE ...]

Tarry is imported unless WITHOUT_TARRY is set, and nothing else knows of it.
"""

import ast
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if IS_OURS := "WITHOUT_TARRY" not in os.environ:
    import tarry  # noqa: F401

SEEN = set()


def watched(model):
    """Notes where the model's first product runs, and in which type."""
    first = next(each for each in model.modules() if isinstance(each, nn.Linear))
    first.register_forward_hook(note)
    return model


@torch.compiler.disable
def note(module, inputs, output):
    SEEN.add(f"{output.device.type} {output.dtype}")


def regression():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return watched(model), DataLoader(TensorDataset(torch.randn(24, 4), torch.randn(24, 1)), 4)


def loop(model, optimizer, loader, backward):
    losses = []
    for x, y in loader:
        backward(loss := (model(x) - y).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def accelerate(**options):
    from accelerate import Accelerator

    (model, loader), accelerator = regression(), Accelerator(**options)
    prepared = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    return loop(*prepared, accelerator.backward)


def accelerate_synchronizes_masks():
    """Each rank starts from its own seed. The results are the spreads of the ranks' draws."""
    from accelerate import Accelerator

    (model, loader), accelerator = regression(), Accelerator(cpu=not IS_OURS)
    accelerator.rng_types = ["xla" if IS_OURS else "torch"]
    model, loader = accelerator.prepare(model, loader)
    torch.manual_seed(accelerator.process_index)
    draws = [torch.rand_like(model(x))[:1] for x, _ in loader]
    return [accelerator.gather(draw).std().item() for draw in draws]


def fabric(**options):
    from lightning import Fabric

    def train(fabric):
        model, loader = regression()
        both = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        return loop(*both, fabric.setup_dataloaders(loader), fabric.backward), list(SEEN)

    losses, seen = Fabric(accelerator="tarry" if IS_OURS else "cpu", **options).launch(train)
    SEEN.update(seen)
    return losses


def lightning(**options):
    import lightning as L

    model, loader = regression()
    losses = []

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            losses.append((loss := (self.model(batch[0]) - batch[1]).square().mean()).detach())
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    with tempfile.TemporaryDirectory() as folder:
        options |= {"default_root_dir": folder, "max_epochs": 2, "logger": False}
        L.Trainer(accelerator="tarry" if IS_OURS else "cpu", **options).fit(Task(), loader)
    return [loss.item() for loss in losses]


def language_task(**settings):
    import transformers as hf

    hf.set_seed(0)
    settings |= {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_hidden_layers=1, **settings))
    tokens = torch.randint(3, 50, (16, 8)).tolist()
    return model, [{"input_ids": ids, "labels": ids} for ids in tokens]


def tensor_parallel():
    import transformers as hf
    from transformers.distributed import DistributedConfig

    model, data = language_task()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = hf.LlamaForCausalLM.from_pretrained(
            folder, distributed_config=DistributedConfig(tp_size=2)
        )
        model.save_pretrained(folder)
    model.model.norm.register_forward_hook(note)
    batches = (torch.tensor([each["input_ids"]]) for each in data[:2])
    return [model(ids, labels=ids).loss.item() for ids in batches]


def trainer(lora=False, sft=False, **options):
    import transformers as hf

    model, data = language_task()
    watched(model)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    options = {
        "per_device_train_batch_size": 4,
        "max_steps": 4,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "bf16": False,
        "use_cpu": not IS_OURS,
        **options,
    }
    with tempfile.TemporaryDirectory() as folder:
        if sft:
            import datasets
            import trl

            words = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
            data = datasets.Dataset.from_list(data)
            each = trl.SFTTrainer(
                model, trl.SFTConfig(folder, **options), train_dataset=data, processing_class=words
            )
        else:
            each = hf.Trainer(model, hf.TrainingArguments(folder, **options), train_dataset=data)
        each.train()
    return [entry["loss"] for entry in each.state.log_history if "loss" in entry]


if __name__ == "__main__":
    file, case, *settings = sys.argv[1:]
    pairs = (setting.split("=") for setting in settings)
    losses = globals()[case](**{name: ast.literal_eval(value) for name, value in pairs})
    if os.environ.get("LOCAL_RANK", "0") == "0":
        Path(file).write_text(json.dumps({"ran": sorted(SEEN), "losses": losses}))
    if torch.distributed.is_initialized():
        # Gloo aborts the process if it still holds a tensor when Python exits.
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
