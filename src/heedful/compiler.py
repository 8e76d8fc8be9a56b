"""How heedful asks XLA to compile."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from platformdirs import user_cache_dir

CACHE_BYTES = 2**30
CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # JAX 0.10 drops optimisation barriers before it fuses, which makes ray casting 5 times slower.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
if jax.__version_info__ < (0, 11):  # its older code generator takes half as long, and runs as fast
    CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, for a function that is called from Python and not from other compiled code."""
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(function, compiler_options=CPU_OPTIONS if on_cpu else None, **options)


def device() -> str:
    """The kind of device, as tuned defaults know it. Only Linux lists a processor's features."""
    if jax.default_backend() != "cpu":
        return "gpu"
    features = Path("/proc/cpuinfo")
    is_fast = features.exists() and "avx512_bf16" in features.read_text()
    return "cpu with bfloat16" if is_fast else "cpu"


def keep_compilations() -> None:
    """Keep compiled code on disk for later processes, unless the user has set JAX's cache up."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", user_cache_dir("heedful"))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
