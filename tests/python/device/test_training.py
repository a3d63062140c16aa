import copy

import pytest
import torch
import workloads
from support import assert_same, clear_metrics, count, executions, run_python, unlowered
from torch import nn
from transformers import AutoModelForMaskedLM, BertConfig, BertForMaskedLM

import tarry
from _tarry.native import C

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda p: torch.optim.Adam(p, 0.01, amsgrad=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01),
    "adamw_single": lambda p: torch.optim.AdamW(p, 0.01, foreach=False),
    "adamw_fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.01),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.001, centered=True),
    "nadam": lambda p: torch.optim.NAdam(p, 0.01),
}


def mlp():
    return nn.Sequential(nn.Linear(6, 20), nn.LayerNorm(20), nn.GELU(), nn.Linear(20, 3))


def small_bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return BertForMaskedLM(BertConfig(vocab_size=99, num_hidden_layers=2, **sizes))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_match_eager_and_a_schedule_compiles_nothing(name, jit):
    start, x, y = mlp(), torch.randn(8, 6), torch.randint(3, (8,))
    weights = []
    for device in ("cpu", "xla"):
        model = copy.deepcopy(start).to(device)
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(6):
            if step == 3:
                clear_metrics()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
        weights.append(list(model.parameters()))
    assert (executions(), count("UncachedCompile"), count("KernelCompile")) == (3, 0, 0)
    assert_same(weights[1], weights[0], rtol=1e-3, atol=1e-4)


def test_an_optimizer_ends_the_step_unless_the_program_does():
    weight = nn.Parameter(torch.ones(3).to("xla"))
    optimizer = torch.optim.SGD([weight], 0.1)

    def programs_run_by_step():
        before = executions()
        weight.sum().backward()
        optimizer.step()
        return executions() - before

    tarry.sync()
    assert [programs_run_by_step() for _ in range(3)] == [0, 1, 1]


def test_foreach_updates_are_seen_by_autograd():
    x = torch.ones(3).to("xla")
    before = x._version
    torch._foreach_add_([x], 1)
    assert x._version == before + 1


@pytest.mark.parametrize("calls_sync", [False, True])
def test_a_bert_step_with_dropout_is_one_cached_program(calls_sync, empty_caches):
    C.set_jit_mode(C.JitMode.auto)
    model = small_bert().to("xla").train()
    assert model.cls.predictions.decoder.weight is model.bert.embeddings.word_embeddings.weight
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    ids, losses = torch.randint(99, (4, 16)), []
    for step in range(12):
        if step == 3:
            clear_metrics()
        loss = model(input_ids=ids.to("xla"), labels=ids.to("xla")).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if calls_sync:
            tarry.sync()
        losses.append(float(loss.detach().cpu()))
    assert (executions(), count("CachedCompile")) == (9, 9)
    assert (count("UncachedCompile"), count("KernelCompile"), unlowered()) == (0, 0, set())
    assert losses[-1] < losses[0] - 1


def test_bert_gradients_match_eager(jit):
    start, ids = small_bert().eval(), torch.randint(99, (3, 11))
    mask = torch.arange(11) < torch.tensor([[11], [7], [4]])
    gradients = []
    for device in ("cpu", "xla"):
        model, given = copy.deepcopy(start).to(device), ids.to(device)
        model(input_ids=given, attention_mask=mask.to(device), labels=given).loss.backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_same(gradients[1], gradients[0])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    start, x = kind(5, 7, num_layers=2, bidirectional=True), torch.randn(4, 3, 5)
    results = []
    for device in ("cpu", "xla"):
        model = copy.deepcopy(start).to(device)
        out, _ = model(x.to(device))
        out.square().sum().backward()
        results.append([out, *(p.grad for p in model.parameters())])
    assert_same(results[1], results[0])


@pytest.mark.parametrize("name", [name for name in workloads.WORKLOADS if name != "bert_train"])
def test_workloads_match_eager_with_every_op_lowered(name):
    results = []
    for device in ("cpu", "xla"):
        torch.manual_seed(0)
        step = workloads.WORKLOADS[name](device, lambda f: f)
        results.append(torch.stack([step(i).cpu() for i in range(2)]))
    assert (results[1] - results[0]).norm() < 1e-3 * results[0].norm()
    assert not unlowered()


def test_pretrained_distilbert_gives_eagers_logits():
    try:
        model = AutoModelForMaskedLM.from_pretrained("distilbert/distilbert-base-uncased")
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    ids = torch.randint(1000, 20000, (2, 24))
    with torch.no_grad():
        want = model(ids).logits
        got = model.to("xla")(ids.to("xla")).logits.cpu()
    assert (got - want).abs().max() < 1e-4 * want.abs().max()


def test_the_demo_reports_both_runs():
    run = run_python("../../examples/train_bert.py", "--steps", "6")
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("final loss") == 2
    assert "Compiles in 6 steps" in run.stdout


@pytest.mark.parametrize("odd", ["nothing", "strides", "shared", "steps", "bfloat16"])
@pytest.mark.patches("fused_adam")
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_is_one_op_only_where_that_is_the_same(kind, odd, jit):
    dtype = torch.bfloat16 if odd == "bfloat16" else torch.float32
    start, gradients = torch.randn(2, 5, 5).to(dtype), torch.randn(3, 2, 5, 5).to(dtype)
    states = []
    for device in ("cpu", "xla"):
        weights = [nn.Parameter(w.to(device, copy=True)) for w in start]
        optimizer = kind(weights, 0.1, weight_decay=0.2, maximize=True, foreach=True)
        for step, both in enumerate(gradients.to(device)):
            for w, g in zip(weights, both, strict=True):
                w.grad = {"strides": g.clone().t(), "shared": g}.get(odd, g.clone())
            if odd == "steps" and step == 0:
                weights[0].grad = None
            before = weights[1]._version
            optimizer.step()
            assert weights[1]._version > before
        states.append((weights, [optimizer.state[w] for w in weights]))
    assert_same(states[1], states[0])
    assert any("fused_adam" in name for name in tarry.metrics.counter_names()) == (
        odd in ("nothing", "steps")
    )
    assert not unlowered()


def test_a_mixture_of_experts_needs_no_program_for_each_routing():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1}
    start = MixtralForCausalLM(MixtralConfig(vocab_size=99, use_cache=False, **sizes))
    batches, results = torch.randint(0, 99, (4, 2, 9)), []
    for device in ("cpu", "xla"):
        model, compiled = copy.deepcopy(start).to(device), []
        for ids in batches:
            model(ids.to(device), labels=ids.to(device)).loss.backward()
            tarry.sync(wait=True)
            compiled.append(count("UncachedCompile"))
        results.append([p.grad for p in model.parameters()])
    assert_same(results[1], results[0], rtol=1e-4, atol=1e-4)
    assert 0 < compiled[1] == compiled[3]
