from functools import partial

import pytest
import torch

import foveate
from faults import check_fault
from foveate import masks
from reference import check, make_qkv


def blocks(B=None, H=None, L=200):
    return foveate.create_block_mask(masks.causal, B, H, L, L, "cpu")


def with_float_lists():
    mask = blocks()
    mask.kv_indices = mask.kv_indices.float()
    return mask


Q, K, V = make_qkv("cpu", B=3, H=4)
HUGE = K[:, :, :1].expand(-1, -1, 2**31, -1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": Q.tolist()}, TypeError, "query is list but must be a torch.Tensor"),
        ({"query": Q.double()}, TypeError, "query is torch.float64 but must be torch.bfloat16"),
        ({"key": K.half()}, TypeError, "key is torch.float16 but must be torch.bfloat16"),
        ({"value": V.to(torch.complex64)}, TypeError, "value is torch.complex64"),
        ({"value": V.to_sparse()}, TypeError, "value is a nested or sparse tensor"),
        ({"key": K.to("meta")}, ValueError, "key is on meta"),
        ({"key": K[0]}, ValueError, r"key has shape \[4, 200, 64\] but must have 4 axes"),
        ({"key": K[:2]}, ValueError, "batch size must be 1 or query's, 3"),
        ({"key": K[..., :8]}, ValueError, "query's head size, 64"),
        ({"value": V[:, :, :9]}, ValueError, "length 200"),
        ({"value": V.repeat(1, 1, 1, 9)}, ValueError, "from 1 to 512"),
        ({"key": HUGE, "value": HUGE}, ValueError, r"2\^31 - 1"),
        ({"query": HUGE}, ValueError, r"2\^31 - 1"),
        ({"key": K[:, :2], "value": V[:, :2]}, ValueError, "enable_gqa=True"),
        ({"key": K[:, :3], "value": V[:, :3], "enable_gqa": True}, ValueError, "divisible by"),
        ({"scale": "1"}, TypeError, "scale is str"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"sinks": torch.zeros(3)}, ValueError, r"sinks has shape \[3\] but must have shape \[4\]"),
        ({"sinks": torch.zeros(4).long()}, TypeError, "sinks is torch.int64"),
        ({"dropout_p": 1.5}, ValueError, "from 0 to 1"),
        ({"return_lse": True, "return_aux": foveate.AuxRequest()}, ValueError, "both given"),
        ({"return_aux": True}, TypeError, "AuxRequest"),
        ({"kernel_options": "fast"}, TypeError, "kernel_options is str"),
        ({"kernel_options": {"config": "fast"}}, ValueError, "must be one of: .*baseline"),
        ({"score_mod": blocks()}, TypeError, "score_mod must be a function"),
        ({"mask_mod": lambda b, h, q, kv: q - kv}, TypeError, "must return torch.bool"),
        ({"block_mask": masks.causal}, TypeError, "goes in mask_mod="),
        ({"block_mask": blocks(), "mask_mod": masks.causal}, ValueError, "both given"),
        ({"block_mask": blocks(L=201)}, ValueError, r"lengths \(201, 201\)"),
        ({"block_mask": blocks(B=2)}, ValueError, r"\[1 or 3, 1 or 4, 2 or more\]"),
        ({"block_mask": blocks(H=2)}, ValueError, r"\[1 or 3, 1 or 4, 2 or more\]"),
        ({"block_mask": blocks()[:, :, 0]}, ValueError, "slice"),
        ({"block_mask": with_float_lists()}, TypeError, "kv_indices is torch.float32"),
    ],
)
def test_flex_attention(changes, error, message):
    with pytest.raises(error, match=message):
        foveate.flex_attention(**{"query": Q, "key": K, "value": V} | changes)


def test_pytorchs_kernel_options_change_nothing():
    hinted = foveate.flex_attention(Q, K, V, kernel_options={"BLOCK_M": 32, "num_warps": 4})
    assert torch.equal(hinted, foveate.flex_attention(Q, K, V))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"Q_LEN": -1}, ValueError, "Q_LEN is -1"),
        ({"KV_LEN": 2**31}, ValueError, "KV_LEN"),
        ({"B": 1.5}, TypeError, "B is float"),
        ({"BLOCK_SIZE": 0}, ValueError, "BLOCK_SIZE is 0"),
        ({"BLOCK_SIZE": (1, 2, 3)}, ValueError, "one integer or two"),
        ({"mask_mod": None}, TypeError, "mask_mod must be a function"),
        ({"mask_mod": masks.documents(torch.zeros(5))}, IndexError, r"shape \[5\]"),
    ],
)
def test_create_block_mask(changes, error, message):
    arguments = {"mask_mod": masks.causal, "B": 1, "H": 1, "Q_LEN": 9, "KV_LEN": 9, "device": "cpu"}
    with pytest.raises(error, match=message):
        foveate.create_block_mask(**arguments | changes)


def test_indices_that_the_shapes_prove_wrong(device):
    qkv, short = make_qkv(device), torch.zeros(199, device=device)
    with pytest.raises(IndexError, match=r"mask_mod reads a tensor of shape \[199\] .* index 199"):
        foveate.flex_attention(*qkv, mask_mod=lambda b, h, q, kv: short[q] == 0)
    with pytest.raises(IndexError, match=r"score_mod .* index -200"):
        foveate.flex_attention(*qkv, lambda s, b, h, q, kv: s + short[~kv], mask_mod=masks.causal)
    with pytest.raises(IndexError, match=r"shape \[0\]"):
        foveate.flex_attention(*qkv, lambda s, b, h, q, kv: s + short[:0][s.long()])


def test_indices_that_only_values_prove_wrong(device):
    qkv, table = make_qkv(device), torch.randn(10, device=device)
    pointers = torch.arange(200, device=device) % 10
    pointers[77] = 2**40
    through_pointer = lambda s, b, h, q, kv: s + table[pointers[kv]]
    from_score = lambda s, b, h, q, kv: s + table[(s * 9).long()]
    mask_mod = lambda b, h, q, kv: table[pointers[q]] > 0
    for options, message in [
        ({"score_mod": through_pointer}, "score_mod .* out of range on axis 0"),
        ({"score_mod": from_score}, "score_mod .* out of range"),
        ({"mask_mod": mask_mod}, "mask_mod .* out of range on axis 0"),
    ]:
        call = partial(foveate.flex_attention, *qkv, **options)
        check_fault(device, call, IndexError, message, "flex_attention", message[:9])
    call = partial(foveate.create_block_mask, mask_mod, 1, 1, 200, 200, device)
    check_fault(device, call, IndexError, "mask_mod .* out of range", "create_block_mask")

    avoids = lambda b, h, q, kv: kv != 77
    for mask in (
        {"mask_mod": avoids},
        {"block_mask": foveate.create_block_mask(avoids, 1, 1, 200, 200, device)},
    ):
        out = foveate.flex_attention(*qkv, through_pointer, **mask)
        expected = foveate.flex_attention(*qkv, lambda s, b, h, q, kv: s + table[kv % 10], **mask)
        assert torch.equal(out, expected)
    check(qkv, lambda s, b, h, q, kv: s + table[(s / 100).long()])


@pytest.mark.gpu
def test_what_the_gpu_refuses():
    q, k, v = make_qkv("cuda")
    with pytest.raises(ValueError, match="key is on cpu but must be on cuda:0"):
        foveate.flex_attention(q, k.cpu(), v)
    with pytest.raises(ValueError, match="a tensor that mask_mod reads is on cpu"):
        foveate.flex_attention(q, k, v, mask_mod=masks.documents(torch.zeros(200)))
    check([q, k, v])


@pytest.mark.parametrize("compiled", [False, True])
def test_falling_document_starts_are_reported(device, compiled):
    ids_of = lambda starts: masks.documents(cu_seqlens=starts, length=64).ids
    if compiled:
        ids_of = torch.compile(ids_of, fullgraph=True, backend="aot_eager")
    ids_of(torch.tensor([0, 10, 50], device=device))
    call = partial(ids_of, torch.tensor([0, 50, 10], device=device))
    check_fault(device, call, ValueError, "cu_seqlens must start at 0 and never fall", "")
