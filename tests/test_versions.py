"""What other releases of JAX and of the converter may lack."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest

from heedful.xla import options as compiler

STORED = Path(__file__).parent / "stored" / "format-1"


@pytest.mark.parametrize(
    "unknown", [{"xla_cpu_retired": True}, {"xla_gpu_command_buffer_scheduling_mode": "RETIRED"}]
)
def test_options_that_xla_lacks_are_left_out_and_the_rest_are_kept(monkeypatch, unknown):
    known = {"xla_dump_to": str(Path("dump").resolve())}  # whose effect can be seen
    for name in ("CPU_OPTIONS", "GPU_OPTIONS"):
        monkeypatch.setattr(compiler, name, unknown | known)

    def doubled(x):
        return 2 * x

    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.jit(doubled, compiler_options=unknown)(3)
    assert compiler.compiled(doubled)(3) == 6
    assert list(Path("dump").glob("*doubled*"))


def export_without(module):
    """In a new process, because the converter loads its plugins only once."""
    code = f"import sys; sys.modules[{module!r}] = None; from heedful.cli import main; main()"
    command = [sys.executable, "-c", code, "export", STORED, "--out=export"]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_export_does_not_need_flax_nnx():
    done = export_without("flax.nnx")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-2000:]
    assert Path("export/act.onnx").stat().st_size


@pytest.mark.parametrize("module", ["onnx_ir", "flax.linen"])
def test_a_converter_that_does_not_load_gives_one_line_with_the_cause(module):
    done = export_without(module)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "jax2onnx" in line and module in line
    assert not Path("export").exists()
