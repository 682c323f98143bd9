"""A chain of launches, apart from the models that record one."""

from unittest import mock

import pytest
import torch

from skimconv.jit import chain, threads
from support.kernels import new_kernel


@pytest.mark.parametrize("earlier_teams", [[], [3]], ids=["first call", "new team"])
def test_a_chain_survives_an_interrupt_while_it_is_laid_out(earlier_teams, set_threads):
    if (pool := threads.pool()) is None or not pool.barrier:
        pytest.skip("needs OpenMP's barrier")
    add, numbers = new_kernel(), torch.zeros(7, dtype=torch.int64)
    run = chain.Chain([(add(amount).prepare(numbers=numbers), 7) for amount in (1, 10)])
    for team in earlier_teams:
        set_threads(team)
        run()
    set_threads(2)
    with mock.patch.object(chain, "chain", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            run()
    numbers.zero_()
    run()
    assert numbers.tolist() == [11] * 7
