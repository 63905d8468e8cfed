"""Signal handlers run during a long call, and what they raise ends it."""

import signal
from functools import partial

import pytest
import torch

import foveate
from reference import make_qkv


def repeated(*shape, dtype=torch.float32):
    return torch.ones(shape[-1], dtype=dtype).expand(shape)


def forward(dtype=torch.float32):
    q, kv = repeated(1, 1, 2**17, 32, dtype=dtype), repeated(1, 1, 2**16, 32, dtype=dtype)
    return partial(foveate.flex_attention, q, kv, kv)


def backward():
    """The mask keeps next to nothing until the forward pass is over."""
    q, reach = repeated(1, 96, 2**11, 8).requires_grad_(), torch.tensor(1)
    out = foveate.flex_attention(
        q, q, q, lambda s, *_: s.sin().exp().cos(), mask_mod=lambda b, h, q, kv: kv < reach
    )
    reach.data.fill_(2**11)
    return partial(out.backward, q.detach())


def planning():
    scattered = lambda b, h, q, kv: (
        (q * kv).float().sin() * (q + kv).float().sin() > 0.5 + (q * kv).float().sin().abs()
    )
    return partial(foveate.create_block_mask, scattered, 1, 1, 2**17, 2**15, "cpu")


def sparse_inputs(queries):
    indices = torch.arange(2048, dtype=torch.int32).expand(1, queries, -1)
    return repeated(1, queries, 16, 576), repeated(1, 2048, 1, 576), indices


def sparse_mla():
    return partial(foveate.sparse_mla, *sparse_inputs(2**13), causal=False)


def sparse_mla_backward():
    q, kv, indices = sparse_inputs(2**11)
    lengths = torch.zeros(1, dtype=torch.int32)
    out, _ = foveate.sparse_mla(q, kv.requires_grad_(), indices, causal=False, topk_length=lengths)
    lengths.data.fill_(2048)
    return partial(out.backward, repeated(*out.shape))


def indexer():
    q, k, weights = repeated(1, 2**14, 16, 64), repeated(1, 2**15, 64), repeated(1, 2**14, 16)
    return partial(foveate.indexer_topk, q, k, weights, 8, causal=False)


@pytest.mark.parametrize(
    "prepare",
    [
        forward,
        pytest.param(partial(forward, torch.bfloat16), id="bf16"),
        backward,
        planning,
        sparse_mla,
        sparse_mla_backward,
        indexer,
    ],
)
def test_a_long_call_can_be_interrupted(prepare):
    call, small, places = prepare(), make_qkv("cpu", L=16, S=16), [None]
    expected = foveate.flex_attention(*small)

    def handle(_, frame):
        """A second signal at one instruction shows that the first did not wait for its end."""
        places.append((frame, frame.f_lasti))
        if places[-1] == places[-2]:
            raise KeyboardInterrupt
        assert torch.equal(foveate.flex_attention(*small), expected)  # It may run anything.
        signal.setitimer(signal.ITIMER_REAL, 0.02)

    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert torch.equal(foveate.flex_attention(*small), expected)
