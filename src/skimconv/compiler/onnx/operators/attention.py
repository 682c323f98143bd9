"""Attention without a cache, and the recurrent layers that text recognisers end in."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.operators.table import operator

ACTIVATIONS = {"LSTM": [b"sigmoid", b"tanh", b"tanh"], "GRU": [b"sigmoid", b"tanh"]}  # no others
_Direction = Literal["forward", "reverse", "bidirectional"]
_State = tuple[Tensor, ...]  # its first part is the output


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: Literal[0] = 0,
    softmax_precision: int = 0,
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
) -> Tensor:
    if has_joined_heads := query.ndim == 3:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (x.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for x in (key, value))
    mask = attn_mask
    if mask is not None:
        hidden = False if mask.dtype == torch.bool else -torch.inf
        if lacking := key.shape[2] - mask.shape[-1]:
            mask = F.pad(mask, (0, lacking), value=hidden)
        if is_causal:
            is_later = mask.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1)
            mask = torch.where(is_later, hidden, mask)
    causal, is_grouped = bool(is_causal) and mask is None, query.shape[1] != key.shape[1]
    y = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=is_grouped
    )
    return y.transpose(1, 2).flatten(2) if has_joined_heads else y


def _recurrent(
    cell: Callable[[int, Tensor, _State], _State],
    projected: list[Tensor],
    initial: list[Tensor],
    lengths: Tensor | None,
    direction: _Direction,
) -> tuple[Tensor, ...]:
    """`cell` takes the number of the direction, one step of that one's `projected`, and a state."""
    outputs, finals = [], []
    for way, inputs in enumerate(projected):
        state, steps = tuple(each[way] for each in initial), [*inputs.unbind()]
        for at in range(len(steps))[:: -1 if way or direction == "reverse" else 1]:
            new = cell(way, steps[at], state)
            if lengths is None:
                state, steps[at] = new, new[0]
                continue
            is_within = (lengths > at)[:, None]
            state = tuple(map(torch.where, [is_within] * len(new), new, state))
            steps[at] = torch.where(is_within, new[0], 0)
        outputs.append(torch.stack(steps))
        finals.append(state)
    return torch.stack(outputs, 1), *(torch.stack(each) for each in zip(*finals, strict=True))


@operator("LSTM", outputs=3)
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: Literal[0] = 0,
) -> tuple[Tensor, ...]:
    def cell(way: int, step: Tensor, state: _State) -> _State:
        into, out, forget, new = (step + F.linear(state[0], recurrence[way])).chunk(4, 1)
        memory = forget.sigmoid() * state[1] + into.sigmoid() * new.tanh()
        return out.sigmoid() * memory.tanh(), memory

    biases = [None] * len(weight) if bias is None else [*bias.unflatten(1, (2, -1)).sum(1)]
    projected = [F.linear(x, *each) for each in zip(weight, biases, strict=True)]
    zeros = x.new_zeros(len(weight), x.shape[1], recurrence.shape[2])
    initial = [zeros if each is None else each for each in (initial_h, initial_c)]
    return _recurrent(cell, projected, initial, sequence_lens, direction)


@operator("GRU", outputs=2)
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    size = recurrence.shape[2]
    biases = x.new_zeros(len(weight), 2, 3 * size) if bias is None else bias.unflatten(1, (2, -1))

    def cell(way: int, step: Tensor, state: _State) -> _State:
        own = F.linear(state[0], recurrence[way], biases[way, 1])
        update, reset = (step + own)[:, :-size].sigmoid().chunk(2, 1)
        if linear_before_reset:
            kept = reset * own[:, -size:]
        else:
            kept = F.linear(reset * state[0], recurrence[way, -size:], biases[way, 1, -size:])
        return ((1 - update) * (step[:, -size:] + kept).tanh() + update * state[0],)

    projected = [F.linear(x, *each) for each in zip(weight, biases[:, 0], strict=True)]
    initial = x.new_zeros(len(weight), x.shape[1], size) if initial_h is None else initial_h
    return _recurrent(cell, projected, [initial], sequence_lens, direction)
