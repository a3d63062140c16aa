"""Trainer and accelerate, unmodified. The oracle is the same script on eager PyTorch."""

import copy
import json
import shutil

import fine_tuning
import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.utils import synchronize_rng_states
from support import assert_same, count, run_python
from torch.utils.data import DataLoader, TensorDataset


@pytest.fixture
def fine_tune(tmp_path):
    try:
        hf.AutoConfig.from_pretrained(fine_tuning.NAME)
    except OSError as error:
        pytest.skip(f"{fine_tuning.NAME} cannot be downloaded: {str(error).splitlines()[0]}")

    def run(*options, launcher=(), **environment):
        run = run_python(*launcher, fine_tuning.__file__, str(tmp_path), *options, **environment)
        assert run.returncode == 0, run.stderr[-3000:]
        return {**json.loads((tmp_path / "0.json").read_text()), "printed": run.stdout}

    yield run
    shutil.rmtree(tmp_path)


def figures(result, after=0):
    names = ("loss", "grad_norm", "eval_loss", "eval_count")
    entries = (entry for entry in result["log"] if entry["step"] > after)
    return [entry[name] for entry in entries for name in names if name in entry]


def test_trainer_logs_evaluates_saves_and_resumes(fine_tune, tmp_path):
    whole = fine_tune()
    assert whole["device"] == "xla" and whole["printed"].count("'grad_norm'") == fine_tuning.STEPS
    evaluations = [entry for entry in whole["log"] if "eval_loss" in entry]
    assert [entry["eval_count"] for entry in evaluations] == [11] * 5
    assert evaluations[-1]["eval_loss"] < evaluations[0]["eval_loss"]
    # By then it has seen a first step, a later one, an evaluation and the end of an epoch.
    assert len(set(whole["compilations"][4:])) == 1, whole["compilations"]

    saved = tmp_path / f"checkpoint-{fine_tuning.SAVED_AT}"
    state = torch.load(saved / "optimizer.pt")["state"]
    assert {value.device.type for each in state.values() for value in each.values()} == {"cpu"}
    resumed = fine_tune("--resume")
    assert len(resumed["compilations"]) == fine_tuning.STEPS - fine_tuning.SAVED_AT + 1
    want = figures(whole, fine_tuning.SAVED_AT)
    assert figures(resumed, fine_tuning.SAVED_AT) == pytest.approx(want, rel=1e-4)


TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"


@pytest.mark.sweep
@pytest.mark.parametrize("launcher", ["", TORCHRUN], ids=["alone", "on two ranks"])
def test_trainer_reaches_eagers_losses(launcher, fine_tune):
    options = {"launcher": launcher.split(), "GLOO_SOCKET_IFNAME": "lo"}
    want = fine_tune("--no-dropout", **options, USE_TORCH_XLA="0", ACCELERATE_USE_CPU="1")
    got = fine_tune("--no-dropout", **options)
    assert (got["device"], want["device"]) == ("xla", "cpu")
    assert figures(got) == pytest.approx(figures(want), rel=1e-3)


def test_accelerate_trains_gathers_and_restores(tmp_path):
    def epoch(model, optimizer, loader, backward, clip):
        for x, y in loader:
            backward((model(x) - y).square().mean())
            clip(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

    eager, dataset = torch.nn.Linear(3, 1), TensorDataset(torch.randn(10, 3), torch.randn(10, 1))
    accelerator, model = Accelerator(), copy.deepcopy(eager)
    ours = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), DataLoader(dataset, 4))
    ours += accelerator.backward, accelerator.clip_grad_norm_
    theirs = eager, torch.optim.AdamW(eager.parameters()), DataLoader(dataset, 4)
    assert accelerator.is_local_main_process and model.weight.device.type == "xla"

    for _ in range(3):
        compiled = count("UncachedCompile")
        epoch(*ours)
        epoch(*theirs, torch.Tensor.backward, torch.nn.utils.clip_grad_norm_)
    assert count("UncachedCompile") == compiled
    accelerator.save_state(tmp_path)
    drawn = torch.rand(8, device="xla").cpu()
    epoch(*ours)
    accelerator.load_state(tmp_path)
    synchronize_rng_states(["xla"])
    assert_same(torch.rand(8, device="xla"), drawn)
    gathered = torch.cat([accelerator.gather_for_metrics(model(x)) for x, _ in ours[2]])
    assert_same(gathered, eager(dataset.tensors[0]))
