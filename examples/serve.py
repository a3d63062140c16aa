"""Serve a sentiment model over HTTP, from as many threads as there are requests.

    python examples/serve.py &
    curl -d "A quiet, moving film." localhost:8000

Each thread records its own graph, and all share the weights and the compiled programs. Nothing here
takes a lock for Tarry's sake, and a request that fails affects no other.
"""

import argparse
import json
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tarry

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Each length is a graph of its own, so texts are padded to a multiple of this.
BUCKET = 16


def load(name: str) -> Callable[[str], dict[str, float]]:
    """Return a function from a text to the probability of each label."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name).to(tarry.device())

    @torch.no_grad()
    def classify(text: str) -> dict[str, float]:
        tokens = tokenizer(
            text, padding=True, pad_to_multiple_of=BUCKET, truncation=True, return_tensors="pt"
        )
        scores = model(**tokens.to(model.device)).logits.softmax(-1)[0].tolist()
        return {model.config.id2label[i]: score for i, score in enumerate(scores)}

    # The tokenizer changes its own settings at its first call, which threads must not do at once.
    classify("")
    return classify


def server(classify: Callable[[str], dict[str, float]], port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                text = self.rfile.read(max(int(self.headers.get("Content-Length", 0)), 0)).decode()
                status, answer = HTTPStatus.OK, classify(text)
            except (ValueError, IndexError) as error:
                status, answer = HTTPStatus.BAD_REQUEST, {"error": str(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode() + b"\n")

    return ThreadingHTTPServer(("localhost", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    with server(load(args.model), args.port) as running:
        print(f"Listening on localhost:{running.server_port}", flush=True)
        running.serve_forever()


if __name__ == "__main__":
    main()
