"""`Cache` and `lazy`, which keep choices, plans and launches."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from skimconv.core.cache import Cache, lazy


@pytest.mark.parametrize("most", [1, 2, 7, 8, 64])
def test_the_newest_entries_stay_within_the_bound(most):
    cache = Cache(most)
    for key in range(3 * most + 5):
        assert cache.put(key, -key) == -key
        assert min(key + 1, most - most // 8) <= len(cache) <= most
        assert list(cache) == list(range(key + 1 - len(cache), key + 1))


def test_putting_again_makes_an_entry_the_newest():
    cache = Cache(2)
    for key, value in zip("abac", range(4), strict=True):
        cache.put(key, value)
    assert cache == {"a": 2, "c": 3}


@pytest.mark.parametrize("value", [7, 0, False, []], ids=str)
def test_obtain_makes_a_value_once(value):
    cache, make = Cache(2), mock.Mock(return_value=value)
    assert cache.obtain("key", make) is cache.obtain("key", make) is value
    assert make.call_count == 1


def test_a_failure_leaves_nothing_behind():
    cache = Cache(2)
    with pytest.raises(ZeroDivisionError):
        cache.obtain("key", lambda: 1 / 0)
    assert not cache


def test_setdefault_keeps_the_first_value_and_the_bound():
    cache = Cache(2)
    assert [cache.setdefault(key, n) for n, key in enumerate("aabc")] == [0, 0, 2, 3]
    assert list(cache) == ["b", "c"]


def test_the_owner_is_told_while_the_oldest_entry_still_exists():
    seen = []
    cache = Cache(2, lambda: seen.append(list(cache)))
    for key in "abbc":
        cache.put(key, key)
    assert seen == [["a", "b", "c"]]


def test_threads_may_share_one():
    cache = Cache(8)

    def is_right(step):
        keys = (n * step % 50 for n in range(20_000))
        return all(cache.obtain(key, lambda key=key: -key) == -key for key in keys)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [1, 3, 7, 9]))
    assert len(cache) <= 8


def test_lazy_computes_once_for_each_owner_even_a_frozen_one():
    made = []

    @dataclasses.dataclass(frozen=True)
    class Owner:
        given: object

        @lazy
        def value(self):
            made.append(self.given)
            return self.given

    first, second = Owner(1), Owner(None)
    assert isinstance(Owner.value, lazy)
    assert not made
    assert [first.value, second.value, first.value, second.value] == [1, None, 1, None]
    assert made == [1, None]
    assert (first, hash(first)) == (Owner(1), hash(Owner(1)))
