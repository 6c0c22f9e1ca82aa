"""A verifiers task set with a tool, and with rewards that want a sandbox or a judge if the row says so."""

import verifiers.v1 as vf

__all__ = ["Rows"]


class Safe(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "safe"

    @vf.tool
    def open(self, code: int) -> str:
        """Open the safe."""
        return "gold" if code == 7 else "locked"


class Job(vf.Task):
    @classmethod
    def toolsets(cls, config):
        return [Safe(vf.ToolsetConfig())]

    @vf.reward(weight=2)
    async def found(self, trace, runtime):
        if self.data.name == "runs":
            await runtime.run(["sh", "-c", trace.last_reply], {})
        if self.data.name == "judges":
            await vf.Judge().complete(trace.last_reply)
        return float("gold" in trace.last_reply)


class Rows(vf.Taskset[Job]):
    def load(self):
        return [
            Job(vf.TaskData(name=name, prompt="What is in the safe?")) for name in ("plain", "runs", "judges")
        ]


if __name__ == "__main__":
    Safe.run()
