"""Properties of any Gymnasium space, against references that share no code with heedful."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from heedful import UsageError
from heedful.env.agent_layout import AgentLayout

QUICK = settings(max_examples=60, derandomize=True, database=None, deadline=None)
SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])
SEEDS = st.integers(0, 999)
STORED = TypeAdapter(AgentLayout)
BOUNDS = {
    "f": [(-1, 1), (0.1, 0.7), (5, 5), (-np.inf, np.inf), (2, np.inf), (-np.inf, -3)],
    "i": [(-3, 4), (7, 7), (0, np.inf), (-np.inf, np.inf)],
    "u": [(0, 255), (1, 2)],
}


@st.composite
def boxes(draw):
    dtype = np.dtype(draw(st.sampled_from(["float32", "float64", "int32", "int64", "uint8"])))
    return spaces.Box(*draw(st.sampled_from(BOUNDS[dtype.kind])), draw(SHAPES), dtype)


@st.composite
def multi_discretes(draw):
    rng, shape = np.random.default_rng(draw(SEEDS)), draw(SHAPES.filter(bool))
    return spaces.MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-2, 3, shape))


def dicts(inner):
    """In the order in which they are drawn, which Gymnasium keeps for a list of pairs."""
    keys = st.sampled_from(["move", "fire", "aim", 2, 10])
    pairs = st.lists(st.tuples(keys, inner), min_size=1, max_size=3, unique_by=lambda p: p[0])
    return pairs.map(spaces.Dict)


SPACES = st.recursive(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-9, 9))
    | multi_discretes()
    | st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]]))
    | boxes(),
    lambda inner: dicts(inner) | st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
    max_leaves=4,
)
TEAMS = st.lists(SPACES, min_size=1, max_size=2)
TURRET = spaces.Dict([("move", spaces.Discrete(3)), ("fire", spaces.Discrete(2))])


def interface_of(team):
    """Agent i both sees and acts in space i."""
    env = SimpleNamespace(observation_space=team.__getitem__, action_space=team.__getitem__)
    return AgentLayout.of(env, range(len(team)))


def parts_of(space):
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def one_hot_or_flat(space, value):
    if (parts := parts_of(space)) is not None:
        keys = sorted(parts, key=str)
        return np.concatenate([one_hot_or_flat(parts[key], value[key]) for key in keys])
    if isinstance(space, (spaces.Box, spaces.MultiBinary)):
        return np.ravel(value)
    each = zip(sizes_of(space), np.ravel(value - space.start), strict=True)
    return np.concatenate([np.eye(size)[chosen] for size, chosen in each])


def sizes_of(leaf):
    if isinstance(leaf, spaces.MultiBinary):
        return [2] * int(np.prod(leaf.shape))
    return np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else getattr(leaf, "nvec", []))


def choices(space, action):
    """The option that an action takes in each discrete value, in the space's own order."""
    if (parts := parts_of(space)) is not None:
        return [one for key, part in parts.items() for one in choices(part, action[key])]
    if isinstance(space, spaces.Box):
        return []
    return np.ravel(action - getattr(space, "start", 0)).tolist()


def random_mask(space, rng):
    """A mask in the space's structure, with each part in some form, and its row for each value."""
    if (parts := parts_of(space)) is None:
        rows = [rng.integers(2, size=size) for size in sizes_of(space)]
        if not rows or rng.random() < 0.1:
            return None, [np.ones_like(row) for row in rows]
        nested = tuple(map(np.int8, rows))
    else:
        drawn = {key: random_mask(part, rng) for key, part in parts.items()}
        rows = [row for _, own in drawn.values() for row in own]
        nested = {key: drawn[key][0] for key in reversed(drawn)}
        if isinstance(space, spaces.Tuple):
            nested = tuple(mask for mask, _ in drawn.values())
    if not rows:
        return None, []
    flat = np.concatenate(rows)
    forms = [nested, nested, flat.astype(bool), flat.astype(np.float32), flat.tolist()]
    return forms[rng.integers(len(forms))], rows


def decoded(layout, agent, vector):
    team = np.tile(np.float32(vector), (len(layout.agents), 1))
    return layout.decode(agent, layout.units.convert(team)[agent])


@QUICK
@given(TEAMS)
@example([TURRET])
def test_spaces_come_back_from_strict_json(team):
    layout = interface_of(team)
    stored = json.dumps(STORED.dump_python(layout, mode="json"), allow_nan=False)
    assert STORED.validate_python(json.loads(stored)) == layout


@QUICK
@given(SPACES, SEEDS)
def test_an_observation_is_flat_and_one_hot_with_sorted_keys(space, seed):
    space.seed(seed)
    layout, value = interface_of([space]), space.sample()
    expected = one_hot_or_flat(space, value)
    np.testing.assert_array_equal(layout.flattened(0, value), expected)
    assert layout.observation_size == len(expected)


@QUICK
@given(TEAMS, SEEDS)
@example([spaces.Box(0, np.inf, (3,), np.int64)], 0)
def test_every_action_is_in_its_space(team, seed):
    layout, rng = interface_of(team), np.random.default_rng(seed)
    for agent, space in enumerate(team):
        legal = layout.legal(agent)[: layout.picks * layout.options]
        rows = legal.reshape(layout.picks, layout.options)
        for control in (-50, -1, rng.uniform(-1, 1), 1, 50):
            picks = [rng.choice(np.flatnonzero(row)) for row in rows]
            action = decoded(layout, agent, picks + [control] * layout.controls)
            assert space.contains(action), action


@QUICK
@given(TEAMS, SEEDS)
@example([TURRET, spaces.Discrete(5)], 1)
def test_a_mask_forbids_exactly_what_it_says(team, seed):
    """Where it forbids every option of a value, all of those are allowed, but no padding."""
    layout, rng = interface_of(team), np.random.default_rng(seed)
    for agent, space in enumerate(team * 3):
        agent %= len(team)
        mask, rows = random_mask(space, rng)
        legal = layout.legal(agent, mask)[: layout.picks * layout.options]
        options = [np.flatnonzero(row) for row in legal.reshape(layout.picks, layout.options)]
        taken = []
        for turn in range(layout.options):
            picks = [own[turn % len(own)] for own in options]
            taken.append(choices(space, decoded(layout, agent, picks + [0] * layout.controls)))
        expected = [np.flatnonzero(row if row.any() else row + 1).tolist() for row in rows]
        assert [sorted(set(column)) for column in zip(*taken, strict=True)] == expected
        assert legal.sum() == sum(map(len, expected)) + layout.picks - len(rows)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 0, 1], "has 3 values, for 5 options"),
        ({"move": [1, 0], "fire": [1, 1, 1]}, "values, for"),
        ({"mvoe": [1, 0, 1]}, "has a part 'mvoe'"),
        ([None], "has 0 values"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(mask, message):
    with pytest.raises(UsageError, match=f"0's action mask.*{message}"):
        interface_of([TURRET]).legal(0, mask)
