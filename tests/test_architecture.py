import subprocess
import sys
from pathlib import Path


def test_imports_run_one_way():
    linter = Path(sys.executable).with_name("lint-imports")
    done = subprocess.run(
        [linter, "--no-cache"], cwd=Path(__file__).parents[1], capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()
