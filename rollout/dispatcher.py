"""Claims prompts while admission allows, plays each one's group, and commits it or hands the prompt back."""

from collections.abc import Callable

import anyio

from buffer.client.producer import Producer
from buffer.errors import GroupTooLarge, SaltstreamError
from buffer.messages import Group, Lease
from buffer.waiting import Signal
from rollout.chat.template import Chat
from rollout.errors import BadSample, EpisodeError, Interrupted
from rollout.groups import GroupMaker
from rollout.salt import WeightVersion
from rollout.sync.syncer import WeightSyncer

# The worker stops after this many rounds of unusable replies with no commit between them. Groups that were in
# flight together count as one round, since a single restart of the engine voids them all.
VOID_ROUNDS = 10


class Dispatcher:
    def __init__(
        self,
        maker: GroupMaker,
        chat: Chat,
        syncer: WeightSyncer,
        producer: Producer,
        changed: Signal,
        warn: Callable[[str], None],
    ) -> None:
        self._maker = maker
        self._chat = chat
        self._syncer = syncer
        self._producer = producer
        self._changed = changed
        self._warn = warn
        self._void_rounds = 0  # since the last commit
        self._voided: set[int] = set()

    async def run(self) -> None:
        async with anyio.create_task_group() as groups:
            while True:
                change, retry_s = self._changed.next(), None
                live = self._syncer.live
                if live and (room := self._room()) > 0:
                    claim = await self._producer.claim(live.lineage, live.number, room)
                    retry_s = claim.retry_s
                    for lease in claim.leases:
                        groups.start_soon(self._play_lease, lease, self._producer.held[lease.id])
                    # Groups that ended during the claim have made room, and may not have told us.
                    if len(claim.leases) == room and self._room() > 0:
                        continue
                with anyio.move_on_after(retry_s):
                    await change.wait()

    def _room(self) -> int:
        return self._maker.spec.generator.max_groups - len(self._producer.held)

    async def _play_lease(self, lease: Lease, while_leased: anyio.CancelScope) -> None:
        producer, syncer, round_begun = self._producer, self._syncer, self._void_rounds
        try:
            with while_leased, producer.activity.generating():
                if (whole := await producer.with_images(lease)) is None:
                    raise Interrupted("Redis has lost an image of the prompt")
                group = await self._maker.make(whole, producer.report.name, syncer.dtype)
                newest = WeightVersion(self._maker.run_id, lease.lineage, group.end_version)
                # Commit nothing until the engine has passed its checks on the newest weights that sampled the group.
                await self._changed.until(lambda: syncer.verified and syncer.verified.continues(newest))
                group = syncer.with_proofs(group)
                if not lease.prompt.is_evaluation:  # an evaluation reports its own failures
                    await self._tell_of_gaps(group)
            if not while_leased.cancel_called and await producer.commit(
                lease, group, _preview(group, self._chat), self._maker.spec.replace_on
            ):
                producer.report.groups += 1
                producer.report.sampled_tokens += sum(
                    len(s.logprobs) for one in group.played for s in one.sequences
                )
                self._void_rounds, self._voided = 0, set()
        except (EpisodeError, GroupTooLarge) as error:
            await producer.give_back(lease.id, "failed", str(error))
        except Interrupted as error:
            await producer.give_back(lease.id, "interrupted", str(error))
        except BadSample as error:
            syncer.recheck()
            await producer.give_back(lease.id, "rejected", str(error))
            if round_begun == self._void_rounds:
                self._void_rounds += 1
            self._voided.add(lease.prompt.ticket)
            # If only one prompt is affected, the fault may be in that prompt, which is skipped in the end.
            if self._void_rounds >= VOID_ROUNDS and len(self._voided) > 1:
                raise SaltstreamError(
                    f"The engine keeps giving replies that cannot be used. {error}"
                ) from None
        producer.held.pop(lease.id, None)
        if self._room() <= 1:  # the worker was full, so it can now claim again
            self._changed.notify()

    async def _tell_of_gaps(self, group: Group) -> None:
        """Tell the user of episodes that failed, and of a reward that the settings name and the group lacks."""
        if error := next((one.error for one in group.played if one.error), None):
            await self._producer.note_error("unscored", group.prompt_id, error)
        name = self._maker.spec.replace_on
        if name and not any(name in one.rewards for one in group.played):
            self._warn(
                f"Some groups have no reward named trainer.replace_on = {name!r}, so their total counts"
            )


def _preview(group: Group, chat: Chat) -> str:
    """The end of the first trajectory's prompt, and its first reply, for people who look at Redis."""
    if not group.sequences:
        return ""
    tokens, reply = group.sequences[0].tokens, group.sequences[0].spans[0]
    asked = chat.plain_text(tokens[max(0, reply.start - 48) : reply.start].tolist())
    return f"...{asked[-100:]} => {chat.plain_text(tokens[reply.start : reply.end][:64].tolist())}"
