"""Follows README.md at a tiny size, in a new environment with the newest or the lowest packages.

    python3 .ci/readme.py newest|lowest

It needs uv on the PATH, which finds or fetches the Python.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
LONGEST_COMMAND = 600  # seconds

TINY = {
    "train.worlds": 4,
    "train.rollout": 4,
    "train.minibatches": 1,
    "train.eval_episodes": 2,
}
STEPS = 64
TRAINING = [f"--steps={STEPS}", *(f"--set={key}={value}" for key, value in TINY.items())]
# For each command: the options that shrink it, and the files that it must write, as patterns.
COMMANDS = {
    "list": ([], []),
    "train": (TRAINING, ["{out}/result.json", "{out}/report.html"]),
    "audit": (["--episodes=2"], ["{run}/audit.json", "{run}/report.html"]),
    "eval": (["--episodes=2"], []),
    "render": (["--frames=3"], ["{out}"]),
    "compare": (
        [*TRAINING, "--seeds=2", "--methods=il,samp"],
        ["{out}/table.json", "{out}/report.html"],
    ),
    "export": ([], ["{out}/team.json", "{out}/speak.onnx", "{out}/act.onnx"]),
}
SNIPPET_FILES = ["runs/*/result.json", "runs/*/audit.json", "runs/*/report.html"]
SHRINK_SNIPPET = f"""
import functools, heedful
def tiny(*arguments, train=heedful.train, steps=None, settings=None, **options):
    return train(*arguments, steps={STEPS}, settings=(settings or {{}}) | {TINY}, **options)
heedful.train = tiny
heedful.Run.audit = functools.partialmethod(heedful.Run.audit, episodes=2)
"""


def steps(readme: str) -> Iterator[list[str]]:
    """Its commands in order, with programs by their bare names, and Python as `python -c`."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", readme, re.DOTALL | re.MULTILINE):
        if language == "python":
            yield ["python", "-c", block]
        elif language == "sh" and "pytest" not in block:  # .ci/run runs the tests
            for command in re.split(r"\n|&&", block.replace("\\\n", " ")):
                words = shlex.split(command, comments=True)
                if words and words[1:3] != ["-m", "venv"]:
                    yield [Path(words[0]).name, *words[1:]]


def shrunk(step: list[str]) -> tuple[list[str], list[str]]:
    """A tiny version of a command, and patterns for the files that it must write."""
    match step:
        case ["python", "-c", code]:
            return ["python", "-c", SHRINK_SNIPPET + code], SNIPPET_FILES
        case ["heedful", name, *given] if name in COMMANDS:
            options, files = COMMANDS[name]
            for flag in {option.partition("=")[0] for option in options} - {"--set"}:
                if flag in given:
                    del given[given.index(flag) : given.index(flag) + 2]
            out = given[given.index("--out") + 1] if "--out" in given else "runs/*"
            run = given[0] if given else None
            return [*step[:2], *given, *options], [f.format(out=out, run=run) for f in files]
    sys.exit(f"Add a tiny version of this command to {__file__}: {shlex.join(step)}")


def newest_python() -> str:
    """The last version that the classifiers promise."""
    minors = re.findall(r"Python :: 3\.(\d+)", " ".join(PROJECT["classifiers"]))
    return f"3.{max(map(int, minors))}"


def lacks_onnxruntime(version: str) -> bool:
    """Whether it has no wheel for this Python. It is often the last library to get one."""
    resolve = ["uv", "pip", "compile", "--quiet", "--only-binary=:all:", "-"]
    tried = subprocess.run(
        [*resolve, f"--python={sys.executable}", f"--python-version={version}"],
        input="onnxruntime",
        capture_output=True,
        text=True,
    )
    return tried.returncode != 0


def make_environment(version: str, home: Path) -> None:
    """With exactly this version of Python. If there is none to be had, it fails."""
    python = sys.executable if sys.version.startswith(f"{version}.") else version
    call(["uv", "venv", "--quiet", f"--python={python}", str(home / "venv")], home)


def install(packages: list[str], is_lowest: bool, home: Path) -> None:
    command = ["uv", "pip", "install", f"--python={home / 'venv'}", *packages]
    if is_lowest:  # what the README names without a version, such as mpe2, has the tests' bound
        command += [r for r in PROJECT["optional-dependencies"]["test"] if _name(r) in packages]
        command += ["--resolution=lowest-direct"]
    print(*re.findall(r"^ \+ (\S+)", call(command, ROOT), re.MULTILINE))


def call(command: list[str], folder: Path, environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=LONGEST_COMMAND,
    )
    if done.returncode or "Traceback (most recent call last)" in done.stdout:
        sys.exit(f"{done.stdout}\nFailed, with status {done.returncode}: {shlex.join(command)}")
    return done.stdout


def check(step: list[str], home: Path) -> None:
    command, patterns = shrunk(step)
    folder = home / "work"
    folder.mkdir(exist_ok=True)
    environment = {key: value for key, value in os.environ.items() if key[:6] != "PYTHON"} | {
        "PATH": f"{home / 'venv/bin'}{os.pathsep}{os.environ['PATH']}",
        "JAX_COMPILATION_CACHE_DIR": str(home / "cache"),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**30),  # a limit makes JAX lock the cache
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        "MPLCONFIGDIR": str(home / "matplotlib"),
        "XLA_FLAGS": "--xla_backend_optimization_level=0",  # compiles several times faster
    }

    def written(pattern: str) -> set[tuple[Path, int]]:
        found = folder.glob(pattern)
        return {(path, path.stat().st_mtime_ns) for path in found if path.stat().st_size}

    before = {pattern: written(pattern) for pattern in patterns}
    output = call(command, folder, environment)
    if missing := [pattern for pattern in patterns if not written(pattern) - before[pattern]]:
        sys.exit(f"{output}\nDid not write {', '.join(missing)}: {shlex.join(command)}")


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("packages", choices=["newest", "lowest"])
    is_lowest = parser.parse_args().packages == "lowest"
    if not shutil.which("uv"):
        sys.exit("This needs uv on the PATH: pip install uv")
    found = list(steps((ROOT / "README.md").read_text("utf-8")))
    if not {"pip", "heedful", "python"} <= {step[0] for step in found}:
        sys.exit("README.md no longer has an installation, commands and Python where expected.")
    version = PROJECT["requires-python"].removeprefix(">=") if is_lowest else newest_python()
    if not is_lowest and lacks_onnxruntime(version):
        print(f"onnxruntime has no wheel for Python {version}, so the export is left out.")
        found = [[w for w in step if w != ".[onnx]"] for step in found if step[1] != "export"]
    with tempfile.TemporaryDirectory(prefix="heedful-readme-") as folder:
        home = Path(folder)
        os.environ["UV_CACHE_DIR"] = str(home / "uv")  # the usual one may hold an older heedful
        make_environment(version, home)
        print(call([str(home / "venv/bin/python"), "--version"], home), end="")
        for step in found:
            start = time.monotonic()
            if step[:2] == ["pip", "install"]:
                install(step[2:], is_lowest, home)
            else:
                check(step, home)
            label = "the Python snippet" if step[0] == "python" else shlex.join(step)
            print(f"{time.monotonic() - start:4.0f} s  {label}", flush=True)


if __name__ == "__main__":
    main()
