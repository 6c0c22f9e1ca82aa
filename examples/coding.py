"""A coding agent with hidden tests. Each episode has its own files, and the model's code runs only in a sandbox."""

from rollout import Sandbox

SANDBOX = Sandbox(seconds=5)


class Workspace:
    def reset(self, tests: list[dict], **row) -> str:
        self._files, self._tests = {}, tests
        return " Save it in solution.py."

    def write(self, path: str, text: str) -> str:
        """Write a file."""
        self._files[path] = text
        return f"Wrote {path}."

    def run(self, code: str) -> str:
        """Run Python beside your files, and see what it prints."""
        return SANDBOX.run(code, self._files).output

    def get_reward(self) -> dict:
        # The right answers stay out here. In the sandbox, the model's code could read them or skip the comparison.
        failures, solution = [], {"solution.py": self._files.get("solution.py", "")}
        for test in self._tests:
            printed = SANDBOX.run(f"from solution import *\nprint({test['call']})", solution).output.strip()
            if printed != test["prints"]:
                failures.append(f"FAILED {test['call']}: expected {test['prints']}, got {printed}")
        return {"score": 1 - len(failures) / len(self._tests), "tests": "\n".join(failures) or "All passed."}
