"""Runs an ONNX file on the inputs beside it, and answers with seconds, or with its peak memory."""

import json
import sys
import time
from pathlib import Path

import numpy
import onnxruntime

if __name__ == "__main__":
    path, options = Path(sys.argv[1]), onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(sys.argv[2])
    # Or its idle threads would take the cores from the process whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Or a second run reserves its memory anew, which takes stock's past 24 GB.
    options.enable_mem_pattern = False
    session = onnxruntime.InferenceSession(path, options)
    inputs = dict(numpy.load(path.with_name("inputs.npz")))
    for line in sys.stdin:
        if json.loads(line) == "bytes":  # `getrusage` would count the parent's, from the fork
            status = Path("/proc/self/status").read_text()
            print(1024 * int(status.partition("VmHWM:")[2].split()[0]), flush=True)
            continue
        start = time.perf_counter()
        outputs = session.run(None, inputs)
        seconds = time.perf_counter() - start
        numpy.save(path.with_suffix(".npy"), outputs[0])
        print(seconds, flush=True)
