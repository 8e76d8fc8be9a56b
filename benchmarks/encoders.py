"""Compares the encoders on a small shape anywhere in a noisy picture, for docs/results.md.

python benchmarks/encoders.py
"""

import shutil
from pathlib import Path

import heedful
from heedful.report.terminal import show_table
from heedful.xla.options import keep_compilations

HERE = Path(__file__).parent
WORLD = f"{HERE.parent}/examples/pictures.py:Lookout"

if __name__ == "__main__":
    keep_compilations()
    vary = {"model.encoder": ["dense", "conv"]}
    done = heedful.compare(WORLD, ["il", "samp"], steps=100_000, vary=vary, out="runs/encoders")
    show_table(done.table)
    shutil.copy(done.path / "table.csv", HERE / "results" / "encoders.csv")
