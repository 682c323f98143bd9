"""Release 406f1d4 kept a hook's closure in a class of its own, which cloudpickle stored by name."""

import pickle

NAME = b"cskimconv.models.capture.closures\n_Rebound\n."


def test_a_stored_function_reads_its_replaced_cell():
    kept, replaced = 2, 3

    def hook(x, *, more=1):
        return x * kept + replaced * more

    rebound = pickle.loads(NAME)()
    vars(rebound).update(__wrapped__=hook, _contents={1: 100})
    assert (rebound(1), rebound(1, more=2), hook(1)) == (102, 202, 5)
