"""One runner with one model, answering timing requests from `compare.py`, a JSON line each.

usage: runner.py mlx-run|llama.cpp|llama.cpp-flash MODEL THREADS
"""

import json
import sys
import time


class Ours:
    def __init__(self, path):
        import mlx_run
        from mlx_run.app.measure import bench

        self.model = mlx_run.load(path)
        self.timed = bench.ours(self.model).timed

    def reply(self, prompt, limit):
        self.model.forget()
        started = time.perf_counter()
        tokens = self.model.generate(prompt, temperature=0, max_tokens=limit).tokens
        return time.perf_counter() - started, len(tokens)


class LlamaCpp:
    def __init__(self, path, threads, flash):
        from llama_cpp import Llama

        self.model = Llama(
            path, n_ctx=5120, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )
        self.context = []

    def timed(self, context, new, count):
        """As llama-bench does it, with no sampling."""
        if context != self.context:
            self.model.reset()
            self.model.eval(context)
        self.context, self.model.n_tokens = context, len(context)
        started = time.perf_counter()
        self.model.eval(new)
        first = time.perf_counter()
        for token in range(count):
            self.model.eval([100 + token])
        return first - started, time.perf_counter() - first

    def reply(self, prompt, limit):
        """Greedy, on the library's own calls: the binding's `create_completion` would add time of its own."""
        import llama_cpp
        import numpy as np

        self.model.reset()
        self.context, count, started = None, 0, time.perf_counter()
        self.model.eval(prompt)
        while count < limit:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.model.ctx, -1), (self.model.n_vocab(),))
            if (token := int(logits.argmax())) == self.model.token_eos():
                break
            self.model.eval([token])
            count += 1
        return time.perf_counter() - started, count


if __name__ == "__main__":
    name, path, threads = sys.argv[1:]
    runner = Ours(path) if name == "mlx-run" else LlamaCpp(path, int(threads), flash=name.endswith("flash"))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(runner, method)(*arguments)), flush=True)
