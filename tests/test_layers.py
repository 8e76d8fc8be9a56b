import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from heedful import layers
from heedful.env.arrays import make_key
from heedful.team.distributions import Categorical
from heedful.xla import hoisting, products
from heedful.xla.options import compiled

X = np.linspace(-30, 30, 2001, dtype="f")


@pytest.mark.parametrize(
    ("ours", "exact"), [(layers.tanh, jnp.tanh), (layers.softplus, jax.nn.softplus)]
)
def test_fast_functions_match_the_exact_ones_and_their_slopes(ours, exact):
    np.testing.assert_allclose(ours(X), exact(X), atol=1e-4)
    np.testing.assert_allclose(jax.vmap(jax.grad(ours))(X), jax.vmap(jax.grad(exact))(X), atol=2e-4)


def test_memory_cells_match_those_of_equinox():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x, hidden, cell = rng.normal(size=(3, 4)).astype("f")

    def with_weights(theirs, from_input, from_state):
        return eqx.tree_at(lambda c: (c.weight_ih, c.weight_hh), theirs, (from_input, from_state))

    gru, lstm = layers.GRU(4, rng), layers.LSTM(4, rng)
    theirs = with_weights(
        eqx.nn.GRUCell(4, 4, False, key=key), gru.from_input.weight, gru.from_state.weight
    )
    np.testing.assert_allclose(gru(x, (hidden,))[0], theirs(x, hidden), atol=1e-4)
    theirs = with_weights(
        eqx.nn.LSTMCell(4, 4, False, key=key), *np.split(lstm.gates.weight, 2, axis=1)
    )
    np.testing.assert_allclose(lstm(x, (hidden, cell)), theirs(x, (hidden, cell)), atol=1e-4)


@pytest.mark.parametrize(("legal", "entropy"), [([1, 0, 1], np.log(2)), ([0, 1, 0], 0)])
def test_masks_leave_entropy_divergence_and_gradients_finite(legal, entropy):
    legal, logits = np.array(legal, bool), jnp.array([1.0, 5, 1])
    policy = Categorical.of(logits, legal)
    assert policy.entropy() == pytest.approx(entropy)
    assert policy.kl(Categorical.of(jnp.array([0.0, -9, 0]), legal)) == pytest.approx(0, abs=1e-6)
    assert np.isfinite(jax.grad(lambda x: Categorical.of(x, legal).entropy())(logits)).all()


def test_samples_follow_the_odds_and_are_legal():
    logits = jnp.tile(jnp.log(jnp.array([9.0, 1, 9, 3, 9])), (20_000, 1))
    drawn = Categorical.of(logits, logits < 2).sample(
        jax.random.uniform(make_key(0, 0), (20_000, 1))
    )
    assert set(np.unique(drawn)) == {1, 3}
    assert (drawn == 3).mean() == pytest.approx(0.75, abs=0.01)


def test_a_hoisted_scan_equals_the_plain_one_and_leaves_one_product_in_its_loop():
    weights, inputs = (np.random.default_rng(0).normal(size=(n, 4, 4)).astype("f") for n in (3, 5))

    def total(scan, weights):
        def step(state, x):
            state = jnp.tanh(x @ weights[0] + state @ weights[1])
            return state, (state @ weights[2], x, 2.0)

        last, outputs = scan(step, jnp.ones((4, 4)), inputs)
        return last.sum() + sum((output**2).sum() for output in outputs)

    found, expected = (
        jax.value_and_grad(total, 1)(s, weights) for s in (hoisting.scan, jax.lax.scan)
    )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected
    )
    traced = jax.make_jaxpr(lambda weights: total(hoisting.scan, weights))(weights)
    (loop,) = [equation for equation in traced.eqns if equation.primitive.name == "scan"]
    assert str(loop.params["jaxpr"]).count("dot_general") == 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_fast_products_round_their_operands_and_nothing_else(precision):
    rng = np.random.default_rng(0)
    x, weight, slope = (rng.normal(size=s).astype("f") for s in [(19, 16), (32, 16), (19, 32)])
    gradient = jax.grad(lambda weight: (jnp.tensordot(x, weight, (-1, 1)) * slope).sum())
    rounded = [np.asarray(jnp.astype(matrix, precision), float) for matrix in (slope, x)]
    found = products.with_fast_products(gradient, precision)(weight)
    np.testing.assert_allclose(found, rounded[0].T @ rounded[1], atol=1e-5)


@pytest.mark.parametrize("product", ["ab,ac->bc", "ab,ca->bc", "ba,ca->cb", "ab,ac->cb"])
def test_a_users_product_runs_in_bfloat16_however_it_is_transposed(product):
    left, right = np.random.default_rng(0).integers(-4, 4, (2, 128, 128)).astype("f")
    narrow = products.with_fast_products(lambda *both: jnp.einsum(product, *both), "bfloat16")
    np.testing.assert_array_equal(compiled(narrow)(left, right), np.einsum(product, left, right))


@pytest.mark.parametrize(("asked", "expected"), [(None, 32.0), ("highest", 32 + 2**-5)])
def test_a_product_keeps_the_precision_that_its_author_asked_for(asked, expected):
    left = jnp.full((32, 32), 1 + 2**-10)  # which bfloat16 rounds to 1
    narrow = products.with_fast_products(lambda a, b: jnp.dot(a, b, precision=asked), "bfloat16")
    np.testing.assert_array_equal(compiled(narrow)(left, jnp.ones((32, 32))), expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_a_fast_recurrence_has_the_same_gradient_and_no_weight_sum_in_its_loop(
    precision, tolerance
):
    rng = np.random.default_rng(0)
    cell, inputs = layers.GRU(16, rng), rng.normal(size=(5, 17, 16)).astype("f")

    def loss(cell):
        def step(state, x):
            return jax.vmap(cell)(x, state), state[0]

        return (jax.lax.scan(step, (inputs[0],), inputs)[1] ** 2).mean()

    gradient = products.with_fast_products(jax.grad(loss), precision)
    for found, exact in zip(
        *map(jax.tree.leaves, (gradient(cell), jax.grad(loss)(cell))), strict=True
    ):
        np.testing.assert_allclose(found, exact, atol=tolerance * np.abs(exact).max())
    loops = [step for step in jax.make_jaxpr(gradient)(cell).eqns if step.primitive.name == "scan"]
    assert str(loops[-1].params["jaxpr"]).count("dot_general") == 1
