"""The cache behind stored responses and remembered tokens."""

import random

from treadle.workers.protocol.fair_cache import FairCache


def test_it_stays_within_its_bytes_and_a_heavy_owner_never_displaces_a_light_one():
    rng, cache = random.Random(0), FairCache(1000)
    for key in range(3):
        cache.put("light", key, "kept", 100)
    for key in range(2000):
        cache.put(rng.choice(["heavy", "other"]), rng.randrange(key + 1), "churned", rng.choice([1, 50, 400, 5000]))
        assert cache.size_bytes <= 1000
    assert [cache.get("light", key) for key in range(3)] == ["kept"] * 3
    assert cache.get("stranger", 0) is None


def test_an_entry_expires_unless_it_is_used():
    now = 0
    cache = FairCache(1000, max_idle_seconds=10, clock=lambda: now)
    for key in ("used", "idle"):
        cache.put("owner", key, key, 100)
    now = 8
    assert cache.get("owner", "used")
    now = 16
    assert (cache.get("owner", "used"), cache.get("owner", "idle")) == ("used", None)
    cache.drop_expired()
    assert cache.size_bytes == 100
