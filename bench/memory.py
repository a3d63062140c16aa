"""The peak resident memory of loading SmolLM2-135M and generating, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

GENERATE = """
import sys, torch, transformers
device, dtype = sys.argv[1], getattr(torch, sys.argv[2])
if device == "xla":
    import tarry
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
prompt = torch.arange(40, device=device)[None]
for _ in range(2):
    model.generate(prompt, max_new_tokens=32, min_new_tokens=32).cpu()
"""
CHAT = Path(__file__).parents[1] / "examples" / "chat.py"
QUESTIONS = "What is a compiler?\nAnd a linker?\n"


def peak_mb(*arguments: object) -> float:
    """With an empty cache, so that it counts the compiler's memory."""
    with tempfile.TemporaryDirectory() as folder:
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"TARRY_CACHE_DIR": folder},
        )
        with child.stdin:
            child.stdin.write(QUESTIONS.encode())
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode != 0:
        raise RuntimeError(f"{arguments} failed")
    return usage.ru_maxrss / 1024


def main() -> None:
    for dtype in ("bfloat16", "float32"):
        ours, eagers = (peak_mb("-c", GENERATE, device, dtype) for device in ("xla", "cpu"))
        print(f"Loading and generating in {dtype}: {ours:.0f} MB, where eager takes {eagers:.0f}")
    for precision in ("int8", "int4"):
        peak = peak_mb(CHAT, "--precision", precision, "--tokens", 64)
        print(f"`examples/chat.py` in {precision}: {peak:.0f} MB")


if __name__ == "__main__":
    main()
