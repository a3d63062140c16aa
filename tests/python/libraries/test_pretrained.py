"""Pretrained models, unmodified, against eager. Each skips if it cannot be downloaded."""

import copy

import pytest
import torch
import transformers as hf
from support import run_python

import tarry
from _tarry.native import C

TEXTS = ["A lazy compiler waits.", "Nothing runs until somebody reads a value, and then all of it."]


@pytest.fixture(autouse=True)
def as_installed(clean_device):
    C.set_jit_mode(C.JitMode.auto)
    with torch.no_grad():
        yield


def download(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")


def assert_near(got, want):
    assert (got.cpu() - want).abs().max() <= 1e-4 * want.abs().max()


def on_device(model, inputs):
    return copy.deepcopy(model).to("xla"), {key: value.to("xla") for key, value in inputs.items()}


def check_generation(model, inputs, **options):
    ours, given = on_device(model, inputs)
    options = {"max_new_tokens": 8, "do_sample": False, **options}
    assert (
        ours.generate(**given, **options).tolist() == model.generate(**inputs, **options).tolist()
    )


@pytest.mark.parametrize(
    "beams,cache",
    [
        (1, "dynamic"),
        (3, "static"),
        pytest.param(1, "static", marks=pytest.mark.sweep),
        pytest.param(3, "dynamic", marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize(
    "kind,name",
    [
        (hf.AutoModelForCausalLM, "distilbert/distilgpt2"),
        (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    ],
)
def test_generation(kind, name, beams, cache):
    tokenizer = download(hf.AutoTokenizer, name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(
        [f"translate English to German: {t}" for t in TEXTS], padding=True, return_tensors="pt"
    )
    check_generation(download(kind, name), inputs, num_beams=beams, cache_implementation=cache)


@pytest.mark.sweep
def test_whisper():
    model = download(hf.WhisperForConditionalGeneration, "openai/whisper-tiny")
    time = torch.arange(32_000) / 16_000
    sound = (time * 1400 * (1 + time)).sin().numpy()
    inputs = download(hf.AutoFeatureExtractor, "openai/whisper-tiny")(
        sound, sampling_rate=16_000, return_tensors="pt"
    )
    check_generation(model, inputs)
    check_outputs(model, {**inputs, "decoder_input_ids": torch.tensor([[50258, 50259]])})


def check_outputs(model, inputs):
    ours, given = on_device(model, inputs)
    want = model(**inputs)[0]
    for _ in range(2):
        assert_near(ours(**given)[0], want)


@pytest.mark.parametrize(
    "name",
    [pytest.param("google/vit-base-patch16-224", marks=pytest.mark.sweep), "microsoft/resnet-50"],
)
def test_images(name):
    check_outputs(
        download(hf.AutoModelForImageClassification, name),
        {"pixel_values": torch.rand(2, 3, 224, 224)},
    )


def test_padded_sentences():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = download(hf.AutoTokenizer, name)(TEXTS, padding=True, return_tensors="pt")
    check_outputs(download(hf.AutoModel, name), inputs)


@pytest.mark.parametrize("imports", ["tarry, transformers", "transformers.modeling_utils, tarry"])
def test_a_pretrained_model_changes_mode_on_the_device(imports):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    download(hf.AutoModel, name)
    model = f"transformers.AutoModel.from_pretrained({name!r}).to('xla')"
    result = run_python("-c", f"import {imports}; {model}.train().eval()")
    assert result.returncode == 0, result.stderr


LOAD = """
import sys, torch, tarry
module = tarry.load(sys.argv[1] + "/bundle").module()
inputs, want = torch.load(sys.argv[1] + "/case.pt")
for device in ("cpu", "xla"):
    got = module(**{key: value.to(device) for key, value in inputs.items()}).logits.cpu()
    assert (got - want).abs().max() <= 1e-4 * want.abs().max()
assert "transformers" not in sys.modules
"""


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "microsoft/resnet-50"])
def test_export_save_and_load_in_a_new_process(name, tmp_path):
    if "bert" in name:
        model, tokenizer = download(hf.AutoModelForMaskedLM, name), download(hf.AutoTokenizer, name)
        example, other = (
            {
                key: tokenizer(texts, padding=True, return_tensors="pt")[key]
                for key in ("input_ids", "attention_mask")
            }
            for texts in (TEXTS, [TEXTS[0], "Yes.", "No."])
        )
    else:
        model = download(hf.AutoModelForImageClassification, name)
        example, other = ({"pixel_values": torch.rand(batch, 3, 224, 224)} for batch in (2, 3))
    dynamic = {
        key: dict.fromkeys(range(1 + ("bert" in name)), torch.export.Dim.DYNAMIC) for key in example
    }
    tarry.export(torch.export.export(model, (), example, dynamic_shapes=dynamic)).save(
        tmp_path / "bundle"
    )
    torch.save((other, model(**other).logits), tmp_path / "case.pt")
    result = run_python("-c", LOAD, tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_example_generates_text():
    download(hf.AutoTokenizer, "distilbert/distilgpt2")
    result = run_python("../../examples/generate.py", "Once upon a time", "--tokens", "5")
    assert result.returncode == 0 and "the same text" in result.stdout, result.stderr


@pytest.mark.parametrize("precision", ["INT8", pytest.param("bf16", marks=pytest.mark.sweep)])
def test_the_example_chats(precision):
    download(hf.AutoTokenizer, "HuggingFaceTB/SmolLM2-135M-Instruct")
    options = "--precision", precision, "--greedy", "--tokens", "12", "--context", "80"
    questions = f"What is the capital of France?\n{'word ' * 99}\nWhat is the capital of Italy?\n"
    result = run_python("../../examples/chat.py", *options, given=questions)
    assert result.returncode == 0, result.stderr
    assert all(each in result.stdout for each in ("Paris", "too long", "Rome", "tokens a second"))
