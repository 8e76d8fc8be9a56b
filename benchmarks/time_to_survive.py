"""How soon teams with signals last as long in defend-the-fort as silent ones do in the end.

python benchmarks/learning.py signals && python benchmarks/time_to_survive.py
"""

import json
from pathlib import Path

import numpy as np

from heedful.runs.folder import RunFolder

FOLDER = Path("runs/signals_defend-the-fort")

if __name__ == "__main__":
    rows = {row["method"]: row for row in json.loads((FOLDER / "table.json").read_text())["rows"]}
    final = rows["il"]["metrics"]["steps_alive"]
    logs = [RunFolder(FOLDER / run).log() for run in rows["signal"]["runs"]]
    curves = np.array([[row["metrics"]["steps_alive"] for row in log] for log in logs])
    share = np.array([row["steps"] for row in logs[0]]) / logs[0][-1]["steps"]
    print(f"Silent teams end at {final:.0f} steps alive. With signals, that is reached after:")
    for name, curve in [
        ("the mean", curves.mean(0)),
        *zip(rows["signal"]["runs"], curves, strict=True),
    ]:
        reached = share[curve >= final]
        print(f"  {name}:", f"{reached[0]:.0%} of the steps" if len(reached) else "never")
