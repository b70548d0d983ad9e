import random
from itertools import pairwise

from treadle.workers.adapters.residency import AdapterResidency


def test_the_least_recently_used_adapter_makes_room():
    residency = AdapterResidency(30)
    for digest in "abca":
        residency.place({digest: 10}, ())
    assert residency.place({"d": 10}, ()) == ["d"]
    assert set(residency.extents) == set("acd")


def test_places_never_overlap_pinned_adapters_never_move_and_an_idle_pool_takes_whatever_fits():
    rng = random.Random(0)
    sizes = {str(number): rng.randint(1, 33) for number in range(20)}
    residency = AdapterResidency(100)
    for _ in range(3000):
        before = dict(residency.extents)
        pinned = rng.sample(sorted(before), rng.randint(0, len(before)))
        wanted = {digest: sizes[digest] for digest in rng.sample(sorted(sizes), rng.randint(1, 3))}
        missing = residency.place(wanted, pinned)
        after = residency.extents
        if missing is None:
            assert pinned and after == before
            continue
        assert set(wanted) | set(pinned) <= set(after) and not set(missing) & set(pinned)
        assert all(before[digest] == extent for digest, extent in after.items() if digest not in missing)
        assert all(end - start == sizes[digest] for digest, (start, end) in after.items())
        assert all(one[1] <= other[0] for one, other in pairwise([(0, 0), *sorted(after.values()), (100, 100)]))
