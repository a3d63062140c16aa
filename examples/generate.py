"""Continue a text with a pretrained model, on eager PyTorch and then on Tarry."""

import argparse
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import tarry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best thing about compilers is")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    texts = []
    for device in ("cpu", tarry.device()):
        inputs = tokenizer(args.prompt, return_tensors="pt").to(device)
        model.to(device)
        start = time.perf_counter()
        tokens = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)
        texts.append(tokenizer.decode(tokens[0].tolist()))
        print(f"{device}: {time.perf_counter() - start:.2f} s\n{texts[-1]}\n")
    print("Both gave the same text." if texts[0] == texts[1] else "The texts differ.")


if __name__ == "__main__":
    main()
