"""From a command to its first token while a server holds the model, beside the HTTP request and llama.cpp's cold start.

usage: loaded.py MODEL.gguf PEER_PYTHON
"""

import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from compare import FIRST_TOKEN, first_output

PLACES = [
    "France",
    "Japan",
    "Spain",
    "Italy",
    "Egypt",
    "India",
    "China",
    "Canada",
    "Brazil",
    "Mexico",
    "Kenya",
    "Norway",
    "Poland",
    "Peru",
    "Chile",
    "Cuba",
]
MLX_RUN = Path(sys.executable).with_name("mlx-run")


def first_event(url, question):
    body = {"messages": [{"role": "user", "content": question}], "stream": True, "temperature": 0}
    started, link = time.perf_counter(), http.client.HTTPConnection(urlsplit(url).netloc)
    link.request("POST", "/v1/chat/completions", json.dumps(body))
    for line in link.getresponse():
        if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
            break
    seconds = time.perf_counter() - started
    link.close()
    return seconds


def main(model, peer_python):
    questions = (f"What is the capital of {place}?" for place in PLACES)  # so that no side finds its prompt cached
    with subprocess.Popen(
        [MLX_RUN, "serve", "-m", model, "--port", "0"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            measures = {
                "command": lambda: first_output([MLX_RUN, "-m", model, "--temp", "0", next(questions)]),
                "HTTP": lambda: first_event(url, next(questions)),
                "llama.cpp, cold": lambda: first_output(
                    [peer_python, "-c", FIRST_TOKEN, model, "What is the capital of Iran?"]
                ),
            }
            times = {name: [] for name in measures}
            for _ in range(len(PLACES) // 2):
                for name, measure in measures.items():
                    times[name].append(measure())
                    time.sleep(0.3)  # the server finishes the pass that it was left in
        finally:
            server.terminate()
    ours, request, peer = medians = [statistics.median(each[1:]) for each in times.values()]
    for name, seconds in zip(times, medians, strict=True):
        print(f"{seconds:.3f} s  {name}")
    print(f"{peer / ours:.1f}x sooner than llama.cpp, {ours - request:.3f} s over the HTTP request")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.setdefault("MLX_RUN_HOME", home)
        main(*sys.argv[1:])
