"""The work of onnx.lua in ONNX Runtime. The arguments are the path, a shape, and the threads and runs."""

import json
import statistics
import sys
import time

import numpy as np
import onnxruntime


def main() -> None:
    path, name, threads, runs = sys.argv[1:]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ids = np.random.default_rng(0).integers(1000, 20000, [int(size) for size in name.split("x")])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    times = []
    for _ in range(3 + int(runs)):
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(round(1e6 * (time.perf_counter() - start)))
    del times[:3]
    row = {"workload": name, "device": "cpu", "mode": "session", "system": "onnxruntime"}
    print(json.dumps(row | {"us": statistics.median(times), "min_us": min(times), "max_us": max(times)}))


if __name__ == "__main__":
    main()
