"""Trains the workload's model for a step, saves it, and resumes it in a new process.

It takes workload.py's options, and fails unless the two runs' next losses are the same.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import workload


def run(options, folder: str, resuming: bool) -> dict:
    after_imports = workload.kernel_counter("status", "VmRSS")
    _, engine = workload.on_swapstore(options, folder)
    generator = torch.Generator().manual_seed(1)
    batches = torch.randint(workload.VOCABULARY, (3, 1, options.tokens), generator=generator)

    def train(ids: torch.Tensor) -> float:
        engine.backward(loss := engine(input_ids=ids, labels=ids).loss)
        engine.step()
        return loss.item()

    if not resuming:
        train(batches[0])
        engine.store.flush()
    started = time.perf_counter()
    (engine.load_checkpoint if resuming else engine.save_checkpoint)(f"{folder}/run")
    seconds = time.perf_counter() - started
    losses = [train(batches[1])]
    with torch.no_grad():  # this one depends on the optimizer's state too
        losses.append(engine(input_ids=batches[2], labels=batches[2]).loss.item())
    peak = (workload.kernel_counter("status", "VmHWM") - after_imports) // 1024
    return {"load_s" if resuming else "save_s": seconds, "peak_mib": peak, "losses": losses}


def main() -> None:
    options, results = workload.parse_options(), []
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        for resuming in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(run, options, folder, resuming).result())
            print(json.dumps(results[-1]), flush=True)
    if results[0]["losses"] != results[1]["losses"]:
        sys.exit("The resumed run differs.")


if __name__ == "__main__":
    main()
