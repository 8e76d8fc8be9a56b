"""A process that steps PettingZoo environments. It talks to its parent on its standard streams."""

import os
import pickle
import sys
import traceback
from typing import Any

import numpy as np

from heedful.adapters.from_pettingzoo import Table
from heedful.limits import TrainingError, UsageError
from heedful.processes import serve_until_gone


class Tables(dict[int, Table]):
    """Its methods are the requests that a parent can make."""

    def open(self, table: int, recipe: bytes, count: int) -> None:
        make, *rest = pickle.loads(recipe)
        self[table] = Table.of(make, count, *rest)

    def play(self, table: int, *arguments: np.ndarray) -> Any:
        return self[table].play(*arguments)

    def render(self, table: int) -> Any:
        env = self[table].envs[0]
        return env.render() if getattr(env, "render_mode", None) == "rgb_array" else None


def main() -> None:
    serve_until_gone(int(sys.argv[1]))
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an environment prints must not reach the pipe
    tables = Tables()
    while requests.peek(1):
        name, *arguments = pickle.load(requests)
        try:
            reply = getattr(tables, name)(*arguments)
        except UsageError as error:
            reply = error
        except Exception:
            reply = TrainingError(f"The environment raised an error:\n{traceback.format_exc()}")
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        sys.stdout.flush()
        replies.flush()


if __name__ == "__main__":
    main()
