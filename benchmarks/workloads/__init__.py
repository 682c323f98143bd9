"""The kinds of call that rows time: each builds its operands, our call and the peer's."""
