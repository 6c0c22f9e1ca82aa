"""vLLM's scheduler, changed so that an urgent request gets in even when the engine is full.

With `--scheduling-policy priority`, vLLM puts such a request at the head of its queue. There it still waits for a free
seat and free KV blocks, which can take as long as a whole episode. So if it was passed over in one step, the youngest
running request goes back to the queue before the next. That request keeps its tokens and its place among the
episodes, and finds most of its KV in the prefix cache when it returns.
"""

import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler


class MakesRoom(Scheduler):  # type: ignore[misc]
    _passed_over = False

    def schedule(self, throttle_prefills: bool = False) -> Any:
        if self._passed_over and (request := self._in_the_way()):
            # These are the steps of vLLM's own flush, after which a request may also resume in the same step.
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
            self.prev_step_scheduled_req_ids.discard(request.request_id)
        output = super().schedule(throttle_prefills)
        self._passed_over = self._in_the_way() is not None
        return output

    def _in_the_way(self) -> Any:
        """The running request that should give way to the first waiting one, if there is one."""
        if self.pause_state != PauseState.UNPAUSED or not self.waiting or not self.running:
            return None
        # A lower number is more urgent.
        request = max(self.running, key=lambda request: (request.priority, request.arrival_time))
        return request if self.waiting.peek_request().priority < request.priority else None


class MakesRoomAsync(MakesRoom, AsyncScheduler):  # type: ignore[misc]
    pass


def build(vllm_config: Any, **arguments: object) -> MakesRoom:
    """This function is the `--scheduler-cls`, because vLLM decides only as it starts whether to schedule ahead."""
    chosen = MakesRoomAsync if vllm_config.scheduler_config.async_scheduling else MakesRoom
    return chosen(vllm_config=vllm_config, **arguments)
