"""A class in the form of TRL's `environment_factory`. It needs nothing from Saltstream but its rows."""


class Dial:
    @staticmethod
    def prompts() -> list[dict]:
        return [{"prompt": [{"role": "user", "content": "A dial shows 0."}], "goal": n} for n in range(1, 10)]

    def reset(self, **row) -> str:
        self.position, self.goal = 0, row["goal"]
        return f" Turn it to {self.goal}."

    def turn(self, steps: int) -> int:
        """Turn the dial.

        Args:
            steps: How far to turn it, which may be negative.

        Returns:
            What it now shows.
        """
        self.position += steps
        return self.position

    def get_reward(self) -> float:
        return float(self.position == self.goal)
