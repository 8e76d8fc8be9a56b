"""Small network layers. Weights are drawn by NumPy, so building a team compiles nothing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import relu, sigmoid
from jaxtyping import Array, ArrayLike, Float

from heedful.xla.options import barrier

Vector = Float[Array, " width"]
RELU_GAIN = 2**0.5


class Linear(eqx.Module):
    """Applies to the last axis. Orthogonal at the start."""

    weight: Float[ArrayLike, "outputs inputs"]
    bias: Float[ArrayLike, " outputs"]

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator, gain: float = 1.0):
        q, r = np.linalg.qr(rng.normal(size=(max(inputs, outputs), min(inputs, outputs))))
        q = gain * q * np.sign(np.diag(r))
        self.weight = np.ascontiguousarray(q.T if inputs >= outputs else q, np.float32)
        self.bias = np.zeros(outputs, np.float32)

    def __call__(self, x: Array) -> Array:
        # On a CPU the weight's gradient is twice as fast in this layout, and a product that XLA
        # has fused with its neighbours is several times slower than one that stands alone.
        y = barrier(jnp.tensordot(barrier(x), self.weight, axes=(-1, 1)))
        return y + jnp.broadcast_to(self.bias, y.shape)


class Stack(eqx.Module):
    """ReLU layers of one width."""

    layers: list[Linear]

    def __init__(self, inputs: int, width: int, depth: int, rng: np.random.Generator):
        self.layers = [Linear(width if i else inputs, width, rng, RELU_GAIN) for i in range(depth)]

    def __call__(self, x: Vector) -> Vector:
        for layer in self.layers:
            x = relu(layer(x))
        return x


class GRU(eqx.Module):
    from_input: Linear
    from_state: Linear
    states = 1

    def __init__(self, width: int, rng: np.random.Generator):
        self.from_input, self.from_state = (Linear(width, 3 * width, rng) for _ in range(2))

    def __call__(self, x: Vector, state: tuple[Vector, ...]) -> tuple[Vector, ...]:
        (hidden,) = state
        x_reset, x_keep, x_new = jnp.split(self.from_input(x), 3)
        h_reset, h_keep, h_new = jnp.split(self.from_state(hidden), 3)
        new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
        return (new + sigmoid(x_keep + h_keep) * (hidden - new),)


class LSTM(eqx.Module):
    gates: Linear
    states = 2

    def __init__(self, width: int, rng: np.random.Generator):
        self.gates = Linear(2 * width, 4 * width, rng)

    def __call__(self, x: Vector, state: tuple[Vector, ...]) -> tuple[Vector, ...]:
        hidden, cell = state
        admit, keep, new, show = jnp.split(self.gates(jnp.concatenate([x, hidden])), 4)
        cell = sigmoid(keep) * cell + sigmoid(admit) * tanh(new)
        return sigmoid(show) * tanh(cell), cell


@jax.custom_jvp
def tanh(x: Array) -> Array:
    """A Pade approximant, within 1e-4. XLA's own is ten times slower once fused on a CPU."""
    x = x.clip(-4.97, 4.97)
    s = x * x
    return x * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + 28 * s)))


tanh.defjvps(lambda tangent, y, x: tangent * (1 - y * y))


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + e^x). On a CPU, `log1p` is never vectorised, and `log` only on a flat array."""
    flat = barrier(x.ravel())
    return barrier(relu(flat) - jnp.log(sigmoid(jnp.abs(flat)))).reshape(x.shape)


softplus.defjvps(lambda tangent, y, x: tangent * sigmoid(x))
