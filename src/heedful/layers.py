"""Small network layers. Weights are drawn by NumPy, so building a team compiles nothing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import relu, sigmoid
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from heedful.xla.options import barrier

__all__ = ["GRU", "LSTM", "Linear", "Stack", "jax_key", "relu", "sigmoid", "softplus", "tanh"]

Vector = Float[Array, " width"]
RELU_GAIN = 2**0.5


def jax_key(rng: np.random.Generator) -> PRNGKeyArray:
    """Draw a JAX key, with which to build a layer of `equinox.nn`.

    Args:
        rng: The generator that `Method.build` is given.

    Returns:
        A new key on each call.
    """
    return jax.random.key(rng.integers(2**31))


class Linear(eqx.Module):
    """A dense layer, which applies to the last axis of an array of any shape.

    Args:
        inputs: The length of that axis.
        outputs: Its length in the result.
        rng: Draws the weights, which start orthogonal.
        gain: Scales the first weights. Use `2**0.5` before a ReLU.
    """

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


class OutputLayer(Linear):
    """The last layer of a policy or a value. It starts near 0, and Muon leaves it to Adam."""

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator):
        super().__init__(inputs, outputs, rng, gain=0.01)


class Stack(eqx.Module):
    """Dense layers of one width, each followed by a ReLU. It applies to the last axis.

    Args:
        inputs: The length of that axis.
        width: The size of each layer.
        depth: The number of layers. With 0, the input passes unchanged.
        rng: Draws the weights.
    """

    layers: list[Linear]

    def __init__(self, inputs: int, width: int, depth: int, rng: np.random.Generator):
        self.layers = [Linear(width if i else inputs, width, rng, RELU_GAIN) for i in range(depth)]

    def __call__(self, x: Vector) -> Vector:
        for layer in self.layers:
            x = relu(layer(x))
        return x


class GRU(eqx.Module):
    """A gated recurrent cell. `cell(x, (hidden,))` gives the next `(hidden,)`.

    Args:
        width: The length of its input and of its state.
        rng: Draws the weights.
    """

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
    """A long short-term memory cell. `cell(x, (hidden, cell))` gives the next such pair.

    Args:
        width: The length of its input and of each part of its state.
        rng: Draws the weights.
    """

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
    """Squash values into [-1, 1]. Once fused on a CPU, `jnp.tanh` is ten times slower.

    Args:
        x: Any array.

    Returns:
        A Pade approximant of tanh(x), which is within 1e-4 of it.
    """
    x = x.clip(-4.97, 4.97)
    s = x * x
    return x * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + 28 * s)))


tanh.defjvps(lambda tangent, y, x: tangent * (1 - y * y))


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """Give a smooth ReLU, several times faster on a CPU than `jax.nn.softplus`.

    Args:
        x: Any array.

    Returns:
        log(1 + e^x).
    """
    # On a CPU, `log1p` is never vectorised, and `log` only on a flat array.
    flat = barrier(x.ravel())
    return barrier(relu(flat) - jnp.log(sigmoid(jnp.abs(flat)))).reshape(x.shape)


softplus.defjvps(lambda tangent, y, x: tangent * sigmoid(x))
