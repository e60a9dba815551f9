"""Every importer at one size and at ten times that size, beside the format's own library reading the same file."""

import contextlib
import io
import logging
import multiprocessing
import os
import resource
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import duckdb
import h5py
import numpy as np
import onnx
import safetensors.numpy
import torch

from benchmarks.quiet import quiet_debugger
from lstmdbg import from_torch

RANDOM = np.random.default_rng(0)
UNITS, ROWS, SAMPLES, CHARACTERS = 360, 100_000, 2000, 3_000_000
WARM_UP, ROUNDS = 0.001, 3


def lstm(scale):
    units = round(UNITS * scale**0.5)
    return torch.nn.LSTM(units, units, 2, batch_first=True)


def weights(scale):
    return {name: tensor.numpy() for name, tensor in lstm(scale).state_dict().items()}


def write_keras(path, scale):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    logging.disable(logging.WARNING)  # that .h5 is an old format
    units = round(UNITS * scale**0.5)
    layers = [keras.layers.LSTM(units, return_sequences=True, recurrent_initializer="uniform") for _ in range(2)]
    keras.Sequential([keras.Input((None, units)), *layers]).save(path)


def read_hdf5(file):
    with h5py.File(file) as root:
        names = []
        root.visit(names.append)
        return [root[name][()] for name in names if isinstance(root[name], h5py.Dataset)]


def write_onnx(path, scale):
    quiet_debugger(weights=weights(scale)).run(f"export {path}")


def write_table(path, scale):
    columns = ", ".join(f"round(random() - 0.5, 5) AS {name}" for name in "abcde")
    duckdb.sql(f"COPY (SELECT {columns} FROM range({round(ROWS * scale)})) TO '{path}'")


def write_untidy_table(path, scale):
    columns = ", ".join(f"CASE WHEN random() > 0.01 THEN round(random(), 5) END AS {name}" for name in "abcd")
    rows = f"SELECT TIMESTAMP '2000-01-01' + INTERVAL (range) HOUR AS hour, {columns} FROM range({round(ROWS * scale)})"
    duckdb.sql(f"COPY ({rows}) TO '{path}'")


def samples(scale):
    return RANDOM.standard_normal((round(SAMPLES * scale), 100, 16), np.float32)


def write_text(path, scale):
    letters = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz     \n", np.uint8)
    Path(path).write_bytes(RANDOM.choice(letters, round(CHARACTERS * scale)).tobytes())


def read_npz(path):
    return dict(np.load(path))


def read_with_duckdb(path):
    return duckdb.connect().sql(f"FROM '{path}'").fetchnumpy()


# For each: the setting, the file's suffix, how it is written, and how its own library reads it.
FILES = {
    "PyTorch checkpoint": ("weights", "pt", lambda path, n: torch.save(lstm(n).state_dict(), path), torch.load),
    "safetensors": (
        "weights",
        "safetensors",
        lambda path, n: safetensors.numpy.save_file(weights(n), path),
        safetensors.numpy.load_file,
    ),
    "`.npz` weights": ("weights", "npz", lambda path, n: np.savez(path, **weights(n)), read_npz),
    "`.keras`": (
        "weights",
        "keras",
        write_keras,
        lambda path: read_hdf5(io.BytesIO(zipfile.Path(path, "model.weights.h5").read_bytes())),
    ),
    "Keras `.h5`": ("weights", "h5", write_keras, read_hdf5),
    "ONNX": ("weights", "onnx", write_onnx, onnx.load),
    "CSV": ("data", "csv", write_table, read_with_duckdb),
    "CSV with dates and gaps": ("data", "csv", write_untidy_table, read_with_duckdb),
    "Parquet": ("data", "parquet", write_table, read_with_duckdb),
    "`.npy`": ("data", "npy", lambda path, n: np.save(path, samples(n)), np.load),
    "`.npz` data": ("data", "npz", lambda path, n: np.savez(path, x=samples(n)), read_npz),
    "Text": ("data", "txt", write_text, lambda path: Path(path).read_text()),
}


def actions(label, scale):
    """Ours and the library's. A model in memory is held against running it, and arrays against copying them."""
    if label == "`from_torch`":
        model = lstm(scale)
        x = torch.randn(4, 20, model.input_size)
        return lambda: from_torch(model, x), lambda: model(x)
    if label == "An array":
        x = samples(scale)
        return lambda: quiet_debugger(data=x), x.copy
    setting, suffix, _, read = FILES[label]
    return lambda: quiet_debugger(**{setting: f"{scale}.{suffix}"}), lambda: read(f"{scale}.{suffix}")


def cpu_seconds(action):
    """With those of child processes, as one reads HDF5."""

    def now():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = now()
    action()
    return now() - start


def measure(label, scale):
    """Seconds, the library's seconds, and the rise of peak resident memory in KiB. It needs a fresh process."""
    for action in actions(label, WARM_UP):
        action()
    ours, theirs = actions(label, scale)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ours()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return *np.min([(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(ROUNDS)], axis=0), peak


@click.command()
@click.option("--only", default="", help="Only the importers whose name holds this.")
def main(only):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["lstmdbg.live", "onnx", "h5py"])
    print("| Importer | File | Opens in | Growth in time | Peak memory | Growth | ÷ the library's time |")
    print("|---" * 7 + "|")
    for label in (each for each in [*FILES, "An array", "`from_torch`"] if only in each):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            size = ""
            if label in FILES:
                _, suffix, write, _ = FILES[label]
                for scale in WARM_UP, 1, 10:
                    write(f"{scale}.{suffix}", scale)
                size = f"{os.path.getsize(f'10.{suffix}') / 2**20:.0f} MiB"
            with ProcessPoolExecutor(1, processes, max_tasks_per_child=1) as pool:
                (small, _, small_peak), (large, library, peak) = pool.map(measure, [label] * 2, [1, 10])
        cells = [label, size, f"{large:.2f} s", f"{large / small:.1f}×", f"{peak / 1024:.0f} MiB"]
        print(
            "|",
            " | ".join([*cells, f"{peak / small_peak:.1f}×" if peak > 1024 else "none", f"{large / library:.1f}×"]),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
