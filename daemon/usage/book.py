"""`UsageBook`, which counts each call's tokens, saves them now and then, and holds keys to their quotas."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NoReturn

from treadle.daemon.accounting.account import RateLimitError
from treadle.daemon.system.threads import run_in_thread
from treadle.daemon.tenants.tenant import Tenant
from treadle.daemon.usage.database import UsageCounts, UsageGroup, add_usage, read_usage

log = logging.getLogger(__name__)

SAVE_SECONDS = 2.0  # A kill loses at most this much, and the calls that had not ended.
# Clients choose their users' names, and any address can be a tenant, so a day's rows need a bound.
MAX_ROWS_PER_KEY_A_DAY = 10_000
MAX_ROWS_A_DAY = 100_000
OTHERS = "(others)"


class UsageBook:
    """The daemon's usage. It is used on the event loop, and no call ever waits for its file or fails because of it."""

    def __init__(
        self,
        path: Path | None,
        has_quotas: Callable[[], bool] = lambda: True,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        """With no `path`, quotas count from the daemon's start. `has_quotas` says whether any key has one now."""
        self._has_quotas = has_quotas
        self.path = path
        self._clock = clock
        self._unsaved: dict[UsageGroup, UsageCounts] = {}
        # This month's tokens, saved or not, by the tenant's name and a period: a day, or a month as 2030-01.
        self._spent: Counter[tuple[str, str]] = Counter()
        self._saving = asyncio.Lock()
        self._error = ""  # why the file could not be used at the last try

        self._day = ""
        self._groups_today: set[UsageGroup] = set()
        self._rows_by_key: Counter[str] = Counter()  # today's

    def record(self, tenant: Tenant, user: str, model: str, counts: UsageCounts) -> None:
        group = self._bounded(UsageGroup(f"{self._clock():%Y-%m-%d}", tenant.name, user, model), tenant.is_address)
        if self.path:
            self._add_unsaved(group, counts)
        if not tenant.is_address:
            self._add_spent(group.day, group.key, counts)

    def check_quota(self, tenant: Tenant) -> None:
        """Raise `RateLimitError` if the tenant has used up its day's or its month's tokens."""
        policy = tenant.policy
        if not policy.has_quota:
            return
        now = self._clock()
        today = now.replace(hour=0, minute=0, second=0, microsecond=0)
        next_month = (today.replace(day=1) + timedelta(days=32)).replace(day=1)
        for quota, unit, period, renewal in (
            (policy.tokens_per_month, "month", f"{now:%Y-%m}", next_month),
            (policy.tokens_per_day, "day", f"{now:%Y-%m-%d}", today + timedelta(days=1)),
        ):
            if quota and self._spent[tenant.name, period] >= quota:
                cause = f"this key has used up its {quota:,} tokens a {unit}, until {renewal:%Y-%m-%d %H:%M} UTC"
                raise RateLimitError(cause, (renewal - now).total_seconds())

    async def keep_saving(self) -> NoReturn:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            if self._unsaved or self._has_quotas():
                await self.save()

    async def save(self) -> None:
        """Write what is unsaved. For quotas, also read this month's sums, which other daemons may have added to."""
        if self.path:
            await asyncio.shield(self._save(self.path))  # A caller that leaves must not take the counts with it.

    async def close(self) -> None:
        await self.save()
        if self._unsaved:
            calls = sum(counts.calls for counts in self._unsaved.values())
            log.warning("WARNING: the usage of %d calls is lost: %s", calls, self._error)

    async def _save(self, path: Path) -> None:
        async with self._saving:
            saving, self._unsaved = self._unsaved, {}
            try:
                if saving:
                    await run_in_thread("usage", lambda: add_usage(path, saving))
                    saving = {}
                if self._has_quotas():
                    month = f"{self._clock():%Y-%m}"
                    saved = await run_in_thread("usage", lambda: read_usage(path, ("day", "key"), month))
                    self._spent.clear()
                    for (day, key, *_), counts in (*saved.items(), *self._unsaved.items()):
                        self._add_spent(day, key, counts)
                self._error = ""
            except Exception as error:  # Whatever goes wrong, it may cost only usage.
                for group, counts in saving.items():
                    self._add_unsaved(group, counts)
                if str(error) != self._error:
                    log.warning("WARNING: usage is kept only in memory for now: %s", error)
                self._error = str(error)

    def _add_unsaved(self, group: UsageGroup, counts: UsageCounts) -> None:
        self._unsaved[group] = self._unsaved.get(group, UsageCounts()).plus(counts)

    def _add_spent(self, day: str, key: str, counts: UsageCounts) -> None:
        for period in (day, day.rpartition("-")[0]):
            self._spent[key, period] += counts.prompt_tokens + counts.generated_tokens

    def _bounded(self, group: UsageGroup, is_address: bool) -> UsageGroup:
        """The group, or one for all the users or addresses that today has no more rows for."""
        if group.day != self._day:
            self._day, self._groups_today, self._rows_by_key = group.day, set(), Counter()
        if group in self._groups_today:
            return group
        if len(self._groups_today) >= MAX_ROWS_A_DAY:
            return group._replace(key=OTHERS if is_address else group.key, user=OTHERS)
        if self._rows_by_key[group.key] >= MAX_ROWS_PER_KEY_A_DAY:
            return group._replace(user=OTHERS)
        self._groups_today.add(group)
        self._rows_by_key[group.key] += 1
        return group
