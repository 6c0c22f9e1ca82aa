"""An ordinary task set for the verifiers package."""

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    answer: int


class Sum(vf.Task[SumData]):
    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(str(self.data.answer) in trace.last_reply)


class Sums(vf.Taskset[Sum]):
    def load(self):
        for n in range(10, 20):
            yield Sum(SumData(prompt=f"What is {n} + 7? Answer in digits.", answer=n + 7), self.config.task)
