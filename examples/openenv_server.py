"""An ordinary OpenEnv server. Give it a Python of its own, since the trainer needs none of its packages:

python -m venv openenv && openenv/bin/pip install openenv && openenv/bin/python examples/openenv_server.py 8000
"""

import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **_) -> Hint:
        self.secret = random.Random(seed).randint(1, 9)
        return Hint(text="Guess my number, from 1 to 9.")

    def step(self, action: Guess, **_) -> Hint:
        if action.number == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if action.number < self.secret else "Lower.", reward=0.0)

    @property
    def state(self) -> State:
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=256)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
