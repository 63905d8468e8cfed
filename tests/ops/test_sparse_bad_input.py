import pytest
import torch

import foveate
from sparse_reference import make_sparse

Q, KV, INDICES = make_sparse("cpu", B=2, S=3, Skv=8, H=4, topk=5)
INDEX_Q, INDEX_K, WEIGHTS = Q[..., :32], KV[:, :, 0, :32], Q[..., 0].float()
CACHE, OUT = foveate.quantize_mla_cache(KV), Q[..., :512].clone()
TABLE = torch.zeros(2, 1, dtype=torch.int32)

GOOD = {
    "sparse_mla": {"q": Q, "kv": KV, "indices": INDICES},
    "sparse_mla_fwd": {"q": Q, "kv": KV, "indices": INDICES},
    "sparse_mla_decode": {"q": Q, "cache": CACHE, "indices": INDICES[:, :, 0]},
    "quantize_mla_cache": {"kv": KV},
    "indexer_topk": {"q": INDEX_Q, "k": INDEX_K, "weights": WEIGHTS, "topk": 4},
    "topk": {"scores": WEIGHTS, "k": 2},
    "indexer_loss": {
        "index_q": INDEX_Q,
        "index_k": INDEX_K,
        "weights": WEIGHTS,
        "indices": INDICES[:, :, 0],
        "q": Q,
        "kv": KV,
    },
}

BAD = {
    "sparse_mla": [
        ({"q": None}, TypeError, "q is NoneType but must be a torch.Tensor"),
        ({"q": Q.double()}, TypeError, "q is torch.float64"),
        ({"kv": KV.half()}, TypeError, "kv is torch.float16 but must be torch.bfloat16"),
        ({"kv": KV.to("meta")}, ValueError, "on meta"),
        ({"kv": KV[0]}, ValueError, "kv has shape .* 4 axes"),
        ({"kv": KV[:1]}, ValueError, "batch size, 2"),
        ({"kv": KV[..., :512]}, ValueError, "last size must be 576"),
        ({"q": Q[..., :64], "kv": KV[..., :64]}, ValueError, "576 or 512"),
        ({"kv": KV.expand(-1, -1, 3, -1)}, ValueError, "divisible by the 3 groups"),
        ({"kv": KV[:, :, :0]}, ValueError, "at least one group"),
        ({"kv": KV[:, :1].expand(-1, 2**31, -1, -1)}, ValueError, r"2\^31 - 1"),
        ({"indices": INDICES.long()}, TypeError, "indices is torch.int64 but must be torch.int32"),
        ({"indices": INDICES[:, :2]}, ValueError, r"\[2, 3, 1, topk\]"),
        ({"indices": INDICES[0, 0, 0]}, ValueError, "indices has shape"),
        ({"sm_scale": float("inf")}, ValueError, "sm_scale is inf"),
        ({"sm_scale": torch.ones(())}, TypeError, "sm_scale is Tensor"),
        ({"d_v": 513}, ValueError, "d_v is 513"),
        ({"q_offset": 1.5}, TypeError, "q_offset is float"),
        ({"q_offset": torch.zeros(2)}, TypeError, "q_offset is torch.float32"),
        ({"topk_length": torch.zeros(3).int()}, ValueError, r"topk_length .* \[2\] or \[2, 3\]"),
        ({"sinks": torch.zeros(3)}, ValueError, r"sinks .* \[4\]"),
    ],
    "sparse_mla_fwd": [
        ({"q": Q.half(), "kv": KV.half()}, TypeError, "must be torch.bfloat16"),
        ({"q": Q[..., :512], "kv": KV[..., :512]}, ValueError, "must be 576"),
        ({"out": OUT.float()}, TypeError, "out is torch.float32"),
        ({"out": OUT[:1]}, ValueError, "out has shape"),
        ({"out": Q[..., :512]}, ValueError, "out has strides .* contiguous"),
        ({"out": Q.flatten()[8 : 8 + OUT.numel()].view_as(OUT)}, ValueError, "out aliases q"),
        (
            {"out": OUT, "lse": OUT.view(torch.float32).flatten()[-24:].view(2, 3, 4)},
            ValueError,
            "lse aliases out",
        ),
    ],
    "sparse_mla_decode": [
        ({"q": Q.half()}, TypeError, "for an FP8 cache"),
        ({"cache": KV.float()}, TypeError, "cache is torch.float32"),
        ({"cache": CACHE[..., :576]}, ValueError, "last size must be 656"),
        ({"cache": CACHE.expand(-1, -1, 2, -1)}, ValueError, "one group"),
    ],
    "quantize_mla_cache": [
        ({"kv": KV[..., :512]}, ValueError, "last size must be 576"),
        ({"kv": KV.int()}, TypeError, "kv is torch.int32"),
    ],
    "indexer_topk": [
        ({"k": INDEX_K.half()}, TypeError, "k is torch.float16"),
        ({"k": INDEX_K[..., :8]}, ValueError, "last size must be 32"),
        ({"k": INDEX_K[:1]}, ValueError, "batch size, 2"),
        ({"q": Q, "k": KV[:, :, 0]}, ValueError, "from 1 to 256"),
        ({"weights": WEIGHTS.bfloat16()}, TypeError, "weights is torch.bfloat16"),
        ({"weights": WEIGHTS[..., :3]}, ValueError, r"weights .* \[2, 3, 4\]"),
        ({"topk": -1}, ValueError, "topk is -1"),
        ({"k_scale": torch.ones(2, 7)}, ValueError, r"k_scale .* \[2, 8\]"),
        ({"k_end": 5}, TypeError, "k_end is int"),
        ({"return_slots": True}, ValueError, "block_table must be given"),
        ({"block_table": TABLE.long()}, TypeError, "block_table is torch.int64"),
        ({"block_table": TABLE[:1]}, ValueError, "block_table has shape"),
    ],
    "topk": [
        ({"scores": WEIGHTS.double()}, TypeError, "scores is torch.float64"),
        ({"scores": WEIGHTS.sum()}, ValueError, "at least one axis"),
        ({"k": 2.0}, TypeError, "k is float"),
    ],
    "indexer_loss": [
        ({"index_k": INDEX_K[:, :7]}, ValueError, "index_k's 7 keys"),
        ({"index_q": INDEX_Q[:, :2]}, ValueError, "index_q has shape"),
        ({"weights": WEIGHTS.half()}, TypeError, "weights is torch.float16"),
        ({"kv": KV.expand(-1, -1, 7, -1)}, ValueError, "its heads must divide"),
        ({"reduction": "max"}, ValueError, "reduction is 'max'"),
        ({"group": 2}, TypeError, "group is int"),
    ],
}


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [(name, *case) for name, cases in BAD.items() for case in cases],
)
def test_it_is_refused_by_name(name, changes, error, message):
    function = getattr(foveate, name)
    function(**GOOD[name])
    with pytest.raises(error, match=message):
        function(**GOOD[name] | changes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "left"),
    [
        (name, key)
        for name, good in GOOD.items()
        for key in list(good)[1:]
        if torch.is_tensor(good[key])
    ],
)
def test_a_tensor_left_on_the_host_is_refused(name, left):
    moved = {k: v.cuda() if torch.is_tensor(v) and k != left else v for k, v in GOOD[name].items()}
    with pytest.raises(ValueError, match=f"{left} .*on cpu"):
        getattr(foveate, name)(**moved)


def test_a_second_derivative_is_refused():
    q = Q.clone().requires_grad_()
    (d_q,) = torch.autograd.grad(foveate.sparse_mla(q, KV, INDICES)[0].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        d_q.sum().backward()
