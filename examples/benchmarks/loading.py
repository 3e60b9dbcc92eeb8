"""CPU time of `load_examples` on 10,000 and 100,000 generated rows. Each figure is a mean."""

import time
import timeit
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import pandas as pd

import halluscope as hs

WRITERS = {
    "csv": partial(pd.DataFrame.to_csv, index=False),
    "jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
    "parquet": pd.DataFrame.to_parquet,
}


def make_frame(row_count):
    return pd.DataFrame(
        {
            "question": f"When does shop {index // 2} open?",
            "answer": f"It opens at {index % 12}.",
            "contexts": [f"Shop {index // 2} opens at six. " * 8, "It is closed on Sundays."],
            "hallucinated": bool(index % 2),
        }
        for index in range(row_count)
    )


def measure_cpu_seconds(path, call_count):
    load = partial(hs.load_examples, path)
    return timeit.timeit(load, "gc.enable()", time.process_time, call_count) / call_count


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        for suffix, write in WRITERS.items():
            small, large = Path(directory, f"small.{suffix}"), Path(directory, f"large.{suffix}")
            write(make_frame(10_000), small)
            write(make_frame(100_000), large)
            hs.load_examples(small)  # Imports the reader.
            # The sizes alternate and take equally long, so that other load on the machine affects both alike.
            runs = [(measure_cpu_seconds(small, 10), measure_cpu_seconds(large, 1)) for _ in range(2)]
            small_seconds, large_seconds = map(fmean, zip(*runs, strict=True))
            ratio = large_seconds / small_seconds
            print(f"{suffix}: {small_seconds:.2f} s, {large_seconds:.2f} s, ratio {ratio:.1f}")
