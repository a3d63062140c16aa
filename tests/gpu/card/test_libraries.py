"""Hugging Face's libraries on the card, in whichever releases are installed."""

import pytest
import torch
from support import count

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:Tarry's integration")


def small_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


def test_the_trainer_takes_the_device_and_has_eagers_losses(tmp_path):
    pytest.importorskip("accelerate")
    tokens = torch.randint(64, (8, 16))
    options = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(
        tmp_path, lr_scheduler_type="constant", report_to=[], save_strategy="no", **options
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(small_llama(), arguments, train_dataset=rows)
    trainer.train()
    assert trainer.model.device.type == "xla" and count("PjrtExecute") > 0

    model = small_llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
    for logged in trainer.state.log_history[:3]:
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert logged["loss"] == pytest.approx(loss.item(), abs=2e-3)


def test_generate_gives_eagers_tokens():
    model, prompt = small_llama().eval(), torch.randint(3, 64, (2, 5))
    want = model.generate(prompt, max_new_tokens=3)
    assert torch.equal(model.to("xla").generate(prompt.to("xla"), max_new_tokens=3).cpu(), want)
