"""The real `transformers serve` under `python -m tarry run`, with a real OpenAI client."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 12
# Runs in the server's processes, as their `sitecustomize`, and notes what the model's one does.
SPY = """
import json, os, sys, threading, time

def watch():
    while time.sleep(0.2) is None:
        metrics = getattr(sys.modules.get("tarry"), "metrics", None)
        if replays := hasattr(metrics, "counter_value") and metrics.counter_value("CaptureReplay"):
            threads = sys.modules["torch"].get_num_threads()
            with open(os.environ["NOTES"] + ".new", "w") as file:
                json.dump({"replays": replays, "threads": threads}, file)
            os.replace(file.name, os.environ["NOTES"])

threading.Thread(target=watch, daemon=True).start()
"""

pytestmark = pytest.mark.sweep


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serving(folder, *options):
    import openai

    (folder / "sitecustomize.py").write_text(SPY)
    port, environment = (
        free_port(),
        os.environ | {"PYTHONPATH": str(folder), "NOTES": str(folder / "notes")},
    )
    command = [
        sys.executable,
        "-m",
        "tarry",
        "run",
        str(Path(sys.executable).with_name("transformers")),
        "serve",
        MODEL,
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", *options]
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        for _ in range(1200):
            assert server.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.25)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def question(user):
    return [{"role": "user", "content": f"Count from {user} to 99." + " Please." * user}]


def eagers_answers(users):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for user in users:
        given = tokenizer.apply_chat_template(
            question(user), add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**given, max_new_tokens=TOKENS, do_sample=False)
        yield tokenizer.decode(tokens[0, given.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    "mode,users", [("--continuous-batching", 16), ("--no-continuous-batching", 3)]
)
def test_many_users_of_whom_some_misbehave(mode, users, tmp_path):
    import openai

    with serving(tmp_path, mode) as client:

        def ask(messages, **options):
            return client.chat.completions.create(
                model=MODEL, messages=messages, temperature=0, **options
            )

        def answer(user):
            if user % 2:
                return ask(question(user), max_tokens=TOKENS).choices[0].message.content
            chunks = ask(question(user), max_tokens=TOKENS, stream=True)
            return "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)

        def hang_up():
            with ask(question(1), max_tokens=4000, stream=True) as chunks:
                return [next(chunks) for _ in range(3)]

        def ask_too_much():
            with pytest.raises(openai.BadRequestError):
                ask([{"role": "user", "content": "word " * 9000}], max_tokens=TOKENS)

        with ThreadPoolExecutor(users + 2) as pool:
            nuisances = [pool.submit(hang_up), pool.submit(ask_too_much)]
            got = list(pool.map(answer, range(users)))
        assert all(each.exception() is None for each in nuisances)
        assert answer(1) == got[1]
        time.sleep(0.5)
    assert got == list(eagers_answers(range(users)))
    notes = json.loads((tmp_path / "notes").read_text())
    # The answer that was abandoned would have taken thousands of steps.
    assert TOKENS < notes["replays"] < 1000 and notes["threads"] == torch.get_num_threads()
