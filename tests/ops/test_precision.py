"""`precision="fp8"` on every device, whether it then runs in 8 bits or in 16."""

from functools import partial

import pytest
import torch

import foveate
from eight_bits import attend, capped, check, check_batch, distance
from foveate import masks
from paged_batches import Batch
from reference import attention, make_qkv


def test_sinks_a_scale_and_the_largest_scores(device):
    qkv, options = make_qkv(device, E=128), {"sinks": torch.randn(2, device=device) + 4}
    for scale in (0.05, -0.1):
        check(qkv, scale=scale, **options)
    _, aux = attend(*qkv, return_lse=False, return_aux=foveate.AuxRequest(max_scores=True))
    exact = attention(*[t.double() for t in qkv])[2]
    torch.testing.assert_close(aux.max_scores.double(), exact, atol=0.1, rtol=0)


@pytest.mark.parametrize("offset", [0, 1, 3, 30])
def test_gradients(device, offset):
    q, k, v = make_qkv(device, 2, 4, 300, E=128, Hkv=2, dtype=torch.float16)
    inputs, d_out = [q, k + offset * torch.randn_like(k[:, :, :1]), v], torch.randn_like(q)

    def gradients(function, dtype):
        leaves = [t.to(dtype).detach().requires_grad_() for t in inputs]
        out = function(*leaves, mask_mod=masks.causal)[0]
        return torch.autograd.grad(out, leaves, d_out.to(dtype))

    pairs = zip(gradients(attend, q.dtype), gradients(attention, torch.float64), strict=True)
    assert max(distance(*pair) for pair in pairs) < 0.07


def test_prefill_with_functions_and_without_packing(device):
    batch = Batch(device, [(300, 300), (300, 2000)])
    options = {"mask_mod": masks.sliding_window(200), "score_mod": capped}
    check_batch(batch, **options)
    unpacked = batch.attend(False, precision="fp8", **options)
    assert torch.equal(unpacked[0], batch.attend(precision="fp8", **options)[0])


def calls(device):
    qkv = make_qkv(device, L=256)
    table = torch.ones(1, 1, 2, 2, dtype=torch.bool, device=device)
    offsets = torch.tensor([0, 100, 256], device=device)
    jagged = [
        torch.nested.nested_tensor_from_jagged(t[0].transpose(0, 1), offsets).transpose(1, 2)
        for t in qkv
    ]
    batch, sdpa = Batch(device, [(200, 300)]), foveate.scaled_dot_product_attention
    return [
        partial(foveate.flex_attention, *qkv),
        partial(sdpa, *qkv, is_causal=True),
        lambda **options: sdpa(*jagged, **options).values(),
        partial(foveate.block_sparse_attention, *qkv, table, block_size=128),
        lambda **options: batch.attend(**options)[0],
    ]


def test_every_call_obeys_it_as_explain_says(device):
    is_used = foveate.explain(*make_qkv(device), precision="fp8").precision == "fp8"
    for call in calls(device):
        usual, narrow = call().double(), call(precision="fp8")
        assert (0.01 < distance(narrow, usual) < 0.05) if is_used else distance(narrow, usual) == 0


@pytest.mark.parametrize("precision", ["fp7", "FP8", "", 8, torch.float8_e4m3fn])
def test_an_unknown_precision_is_refused(precision):
    for call in calls("cpu"):
        with pytest.raises(ValueError, match=r'precision is .* but must be "fp8" or None'):
            call(precision=precision)


def test_compiled_and_exported_programs_keep_it(device):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v, mask_mod=masks.causal)[0]

    qkv = tuple(make_qkv(device))
    program = torch.export.export(Attend(), qkv)
    assert "'fp8'" in program.graph_module.code
    for module in (program.module(), torch.compile(Attend(), backend="aot_eager", fullgraph=True)):
        assert torch.equal(module(*qkv), Attend()(*qkv))
