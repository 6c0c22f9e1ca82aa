"""Proves from an engine's cached-token counts that a new salt, or a flush, puts old KV out of reach.

We keep a few random tokens in the engine's prefix cache, and send them again after each sync. For example:

    version 3, salt v3    16 tokens cached    so these tokens can hit
    version 4, salt v3    16 tokens cached    so an episode that spans the sync keeps its KV
    version 4, salt v4     0 tokens cached    so a new episode gets no KV of version 3

The counts are whole numbers, so this proof is exact in any dtype.
"""

import random
from collections.abc import Callable

from rollout.engines.base import Engine, Request
from rollout.errors import StaleCache
from rollout.salt import WeightVersion, salt_for, sync_action
from rollout.settings import WorkerSpec

# This many random tokens are enough that no real prompt begins with the same ones.
FEWEST_TOKENS = 8
# These ids are in every vocabulary.
TOKEN_IDS = range(3, 19)
# A request that should hit gets several tries, since its KV can be evicted or lie on another data-parallel rank.
TRIES = 3


class CacheProof:
    """The proof for one engine, whose prefix cache has blocks of `block` tokens.

    The syncer starts a new proof whenever the engine has restarted or needs a repair.
    """

    def __init__(
        self, engine: Engine, spec: WorkerSpec, block: int | None, warn: Callable[[str], None]
    ) -> None:
        self._engine = engine
        self._spec = spec
        self._warn = warn
        cached = -(-FEWEST_TOKENS // block) * block if block else 0
        self._can_hit = 0 < cached < spec.max_context_tokens - 1
        # An engine always computes a request's last token, so one more is sent than should be cached.
        self._tokens = random.SystemRandom().choices(TOKEN_IDS, k=cached + 1)
        # The salt that the tokens are cached under, and the version that the engine then served.
        self._salt: str | None = None
        self._cached_at: WeightVersion | None = None
        self._tries_across_a_sync = TRIES
        self._warm_at = -1
        # If no request can ever hit the cache, then none can get stale KV.
        self.proved = block == 0 or cached >= spec.max_context_tokens

    async def keep_warm(self, work_done: int) -> None:
        """Send the tokens again if `work_done` has changed since the last call.

        If other requests evicted the tokens before a flush, they would miss even if the flush did nothing.
        """
        if self._cached_at and work_done != self._warm_at:
            self._warm_at = work_done
            await self._hits(self._salt)

    async def check(self, version: WeightVersion, last_flush: int) -> None:
        """Test the cache once the engine serves `version`. Raises `StaleCache` if old KV can be reached."""
        if not self._can_hit:
            return
        salt = salt_for(self._spec.run_name, version) if self._spec.generator.use_cache_salt else None
        if self._cached_at is None:
            await self._begin(salt)
        elif sync_action(self._cached_at, version, last_flush) == "load_and_flush":
            await self._must_miss(self._salt, f"after the flush for version {version.number}")
        elif salt is None:
            # This run has neither salt nor flush, so after a sync new episodes do use old KV.
            self.proved &= self._cached_at.continues(version)
        elif salt != self._salt:
            await self._check_later_turn()
            await self._must_miss(salt, f"under the new salt of version {version.number}")

    async def _begin(self, salt: str | None) -> None:
        """Show that the tokens can hit, since a later miss would otherwise prove nothing."""
        await self._hits(salt)
        for _ in range(TRIES):
            if await self._hits(salt):
                self.proved = True
                break
        else:
            self._tries_across_a_sync = 0
            self._warn(
                "reports no cache hit for a repeated request, so nothing is proved of its prefix cache."
            )
        if salt:
            await self._must_miss(f"{salt}:other", "under another salt")
            self._salt = salt

    async def _check_later_turn(self) -> None:
        """Warn if the old salt no longer hits. An episode that spans a sync would then compute its context again."""
        if not self._tries_across_a_sync:
            return
        if await self._hits(self._salt):
            self._tries_across_a_sync = 0
            return
        self._tries_across_a_sync -= 1
        if not self._tries_across_a_sync:
            self._warn(
                "keeps no KV across a sync, so later turns compute their whole context again. That is only slow. "
                "Its cache may be too small."
            )

    async def _must_miss(self, salt: str | None, when: str) -> None:
        if await self._hits(salt):
            raise StaleCache(
                f"The engine ({self._engine.name}) served {len(self._tokens) - 1} tokens from its prefix cache "
                f"{when}, where it should have found none. So it would sample over stale KV. Take away any proxy "
                "or KV connector that ignores salts or flushes, or start it with --no-enable-prefix-caching."
            )

    async def _hits(self, salt: str | None) -> bool:
        request = Request(tokens=self._tokens, max_tokens=1, salt=salt, urgent=True)
        reply = await self._engine.generate(request)
        self._salt, self._cached_at = salt, WeightVersion.parse(reply.versions[-1][0]) or self._cached_at
        return reply.cached_tokens >= len(self._tokens) - 1
