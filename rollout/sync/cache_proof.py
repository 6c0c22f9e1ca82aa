"""Proves from an engine's cached-token counts that a new salt, or a flush, puts old KV out of reach.

A few random tokens are kept in the engine's prefix cache. After each sync they are sent again, and must miss.
Counts are whole numbers, so this is exact in any dtype.
"""

import random
from collections.abc import Callable

from rollout.engines.base import Engine, Request
from rollout.errors import StaleCache
from rollout.salt import WeightVersion, salt_for, sync_action
from rollout.settings import WorkerSpec

FEWEST_TOKENS = 8  # enough that no prompt begins with the same ones
TOKEN_IDS = range(3, 19)  # low enough for any vocabulary
TRIES = 3  # for a request that should hit, since KV can be evicted or lie on another data-parallel rank


class CacheProof:
    """One unbroken spell on an engine, whose prefix cache has blocks of `block` tokens."""

    def __init__(
        self, engine: Engine, spec: WorkerSpec, block: int | None, warn: Callable[[str], None]
    ) -> None:
        self._engine = engine
        self._spec = spec
        self._warn = warn
        cached = -(-FEWEST_TOKENS // block) * block if block else 0
        self._can_hit = 0 < cached < spec.max_context_tokens - 1
        self._tokens = random.SystemRandom().choices(TOKEN_IDS, k=cached + 1)  # the last is always computed
        self._salt: str | None = None  # that the tokens are cached under
        self._cached_at: WeightVersion | None = None
        self._tries_across_a_sync = TRIES
        self._warm_at = -1
        self.proved = block == 0 or cached >= spec.max_context_tokens  # with nothing to hit, nothing is stale

    async def keep_warm(self, work_done: int) -> None:
        """Send the tokens again if `work_done` has grown. Evicted before a flush, they would miss even without it."""
        if self._cached_at and work_done != self._warm_at:
            self._warm_at = work_done
            await self._hits(self._salt)

    async def check(self, version: WeightVersion, last_flush: int) -> None:
        """Call it once the engine serves `version`."""
        if not self._can_hit:
            return
        salt = salt_for(self._spec.run_name, version) if self._spec.generator.use_cache_salt else None
        if self._cached_at is None:
            await self._begin(salt)
        elif sync_action(self._cached_at, version, last_flush) == "load_and_flush":
            await self._must_miss(self._salt, f"after the flush for version {version.version}")
        elif salt is None:
            self.proved &= self._cached_at.continues(version)  # this run chose neither salt nor flush
        elif salt != self._salt:
            await self._check_later_turn()
            await self._must_miss(salt, f"under the new salt of version {version.version}")

    async def _begin(self, salt: str | None) -> None:
        """A miss proves something only if these tokens can hit."""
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
        """A trajectory that spans a sync keeps its salt, so that it need not compute its context again."""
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
        self._salt, self._cached_at = salt, WeightVersion.parse(reply.labels[-1][0]) or self._cached_at
        return reply.cached_tokens >= len(self._tokens) - 1
