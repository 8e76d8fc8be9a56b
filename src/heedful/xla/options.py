"""How heedful asks XLA to compile."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import jax
from platformdirs import user_cache_dir

CACHE_BYTES = 2**30
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# Where each core has work of its own, handing parts of it to other threads only empties caches.
ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# Optimising such code takes far longer than running it.
SELDOM_RUN = {"xla_backend_optimization_level": 0}
# Whole loops go into one CUDA graph, so that the host does not launch each small kernel.
GPU_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


def on_cpu() -> bool:
    """Say whether JAX computes on the CPU, and not on an accelerator."""
    return jax.default_backend() == "cpu"


def barrier(values: Any) -> Any:
    """Give `values` back unchanged, but keep XLA from fusing across them on a CPU.

    On a GPU it does nothing, since there each fusion saves a kernel launch.
    """
    return jax.lax.optimization_barrier(values) if on_cpu() else values


def compiled(
    function: Callable[..., Any], on_a_cpu: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    """Compile a function as `jax.jit` does, with the XLA options that suit this device.

    The result must be called from Python, and not from other compiled code. `on_a_cpu` holds more
    of XLA's options, such as `ONE_THREAD` or `SELDOM_RUN`, and `options` are for `jax.jit`.
    """
    wanted = {**CPU_OPTIONS, **(on_a_cpu or {})} if on_cpu() else GPU_OPTIONS
    return jax.jit(function, compiler_options=_supported(*wanted.items()), **options)


def in_background(traced: Any) -> Future[Any]:
    """Compile what a `compiled` function's `trace` gave, while Python gets on with other work.

    Once that is done, a call of the function with such arguments finds it ready.
    """
    return ThreadPoolExecutor(1).submit(traced.lower().compile)


@cache
def _supported(*options: tuple[str, Any]) -> dict[str, Any]:
    """Keep the options that this XLA takes. They come and go, and ours are only for speed."""
    try:
        jax.jit(lambda: ()).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        if len(options) == 1:
            return {}
        return dict(option for option in options if _supported(option))
    return dict(options)


def device() -> str:
    """Name the kind of device, which defaults depend on: "gpu", "cpu with bfloat16" or "cpu".

    Only Linux lists a processor's features, so elsewhere every CPU is a plain "cpu".
    """
    if not on_cpu():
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
