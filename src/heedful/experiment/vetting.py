"""All that is tried once before a new run begins. `train` refuses what `check` reports."""

from collections.abc import Iterator
from contextlib import closing

from heedful.config.recipe import Recipe
from heedful.env.targets import is_matrix
from heedful.experiment import method_checks, rivalry
from heedful.experiment.build import Worlds, game_in, learner_in, require_memory
from heedful.experiment.jobs import Parent
from heedful.limits import UsageError
from heedful.play.game import Game
from heedful.team.step import Team
from heedful.training.critics import initial_params
from heedful.training.stored_state import restored_params


class Vetter:
    """Vets any number of recipes, and plays each of their worlds only once.

    If it `is_local`, each must also fit this machine's memory.
    """

    def __init__(self, is_local: bool = True):
        self._is_local, self._worlds, self._played = is_local, Worlds(), set[str]()

    def team(self, recipe: Recipe) -> Team:
        """Build a team with only the checks that building makes, as for a run that has begun."""
        return self._game(recipe).team

    def vet(self, recipe: Recipe, parent: Parent | None) -> Team:
        """Build a new run's team, or raise a `UsageError` for the first problem."""
        game = self._game(recipe)
        with closing(game.world):
            if parent:
                restored_params(parent.checkpoint, initial_params(game.team, 0))
            for problem in self.problems(recipe, game):
                raise UsageError(problem)
        return game.team

    def problems(self, recipe: Recipe, game: Game) -> Iterator[str]:
        """List what would make a result wrong, each in a sentence."""
        yield from method_checks.problems(game.team, recipe.settings.train, recipe.method)
        world, target = game.world, game.team.method.loss_target
        if is_matrix(target):
            world.require_fixed_order()
        if recipe.may_have_sides and (key := repr(recipe.settings.world)) not in self._played:
            self._played.add(key)
            if problem := rivalry.problem(world):
                yield problem

    def _game(self, recipe: Recipe) -> Game:
        learner = learner_in(game_in(self._worlds.of(recipe), recipe), recipe)
        if self._is_local:
            require_memory(learner)
        return learner.game
