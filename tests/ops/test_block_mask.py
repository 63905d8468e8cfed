import copy
import io
import pickle

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import foveate
from faults import check_fault
from foveate import masks
from foveate._ops.function_mask import lists_in_force
from reference import check, check_gradients, listed, make_qkv

LISTS = [
    f"{full}{side}_{part}"
    for full in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]


def per_head(b, h, q, kv):
    return (q - kv + 30 * b).abs() < 70 + 100 * h


@pytest.mark.parametrize("size", [16, 128, (48, 200), 1000], ids=str)
@pytest.mark.parametrize("mask_mod", [masks.causal, per_head, foveate.noop_mask])
def test_lists_equal_pytorchs(device, mask_mod, size):
    ours, theirs = (
        m.create_block_mask(mask_mod, 2, 3, 400, 530, device, size) for m in (foveate, pytorch)
    )
    for name in LISTS:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), msg=name)
    assert (ours.shape, ours.BLOCK_SIZE, ours.mask_mod) == (
        theirs.shape,
        theirs.BLOCK_SIZE,
        mask_mod,
    )


@pytest.mark.parametrize("size", [7, 64, 128, (256, 32)], ids=str)
@pytest.mark.parametrize("separate", [True, False])
def test_attention_with_any_block_size(device, size, separate):
    blocks = listed(per_head, 5, 8, 333, 450, device, size, separate_full_blocks=separate)
    assert (blocks.full_kv_indices is not None) == separate
    check(make_qkv(device, 5, 8, 333, 450, Hkv=2), mask_mod=per_head, block_mask=blocks)


def from_lists(device, counts, indices, *full, mask_mod=None):
    lists = [torch.tensor([[rows]], device=device) for rows in (counts, indices, *full)]
    return foveate.BlockMask.from_kv_blocks(
        *lists, mask_mod=mask_mod, seq_lengths=(256, 384), compute_q_blocks=False
    )


def test_lists_decide_and_the_function_counts_in_partial_blocks_alone(device):
    even = lambda b, h, q, kv: kv % 2 == 0
    blocks = from_lists(device, [2, 0], [[2, 0], [99, -7]], [1, 1], [[2], [1]], mask_mod=even)
    classes = torch.tensor([[1, 0, 2], [0, 2, 0]], device=device)
    listed = lambda b, h, q, kv: classes[q // 128, kv // 128] + (kv % 2 == 0) >= 2
    check(make_qkv(device, L=256, S=384), mask_mod=listed, block_mask=blocks)


@pytest.mark.parametrize(
    ("counts", "indices"),
    [([2, 1], [[0, 3], [1, 0]]), ([2, 1], [[-1, 0], [1, 0]]), ([1, 3], [[0, 0], [1, 1]])],
)
def test_a_bad_entry_is_reported(device, counts, indices):
    qkv, blocks = make_qkv(device, L=256, S=384), from_lists(device, counts, indices)
    call = lambda: foveate.flex_attention(*qkv, block_mask=blocks)
    check_fault(device, call, ValueError, "block_mask has an entry out of range", "flex_attention")


@pytest.mark.parametrize(("B", "H"), [(None, 2), (1, 2), (2, None), (2, 1), (None, None)])
def test_an_axis_left_out_but_used(device, B, H):
    blocks = foveate.create_block_mask(per_head, B, H, 200, 200, device, 32)
    check_gradients(make_qkv(device), mask_mod=per_head, block_mask=blocks)


def test_a_table_that_is_expanded_over_heads(device):
    kept = torch.arange(200, device=device) < torch.tensor([[70], [150]], device=device)
    table = kept[:, None, None].expand(2, 4, 200, 200)
    mask_mod = lambda b, h, q, kv: table[b, h, q, kv]
    blocks = foveate.create_block_mask(mask_mod, 2, None, 200, 200, device)
    check_gradients(make_qkv(device, 2, 4), mask_mod=mask_mod, block_mask=blocks)


class Documents:
    def __init__(self, device):
        self.ids = torch.zeros(2, 256, dtype=torch.int64, device=device)

    def __call__(self, b, h, q, kv):
        return self.ids[b, q] == self.ids[b, kv]


def saved_and_loaded(blocks):
    torch.save(blocks, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def there_and_back(blocks):
    return blocks.to("cpu").to(blocks.q_indices.device)


JOURNEYS = [
    lambda blocks: blocks,
    copy.copy,
    copy.deepcopy,
    lambda blocks: pickle.loads(pickle.dumps(blocks)),
    saved_and_loaded,
    there_and_back,
]


def hide_first_rows(blocks):
    blocks.full_kv_num_blocks.data[0, 0, 0] = 0  # No version counter sees this.


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("journey", JOURNEYS)
def test_the_function_rules_until_the_lists_are_edited(device, journey, inference):
    qkv, first_hidden = make_qkv(device), lambda b, h, q, kv: q >= 100
    with torch.inference_mode(inference):
        made = foveate.create_block_mask(Documents(device), None, None, 200, 200, device, 100)
        blocks = journey(made)
        blocks.mask_mod.ids[1, 90:] = 1
        check(qkv, mask_mod=blocks.mask_mod, block_mask=blocks)
        hide_first_rows(blocks)
        for edited in (blocks, journey(blocks)):
            check(qkv, mask_mod=first_hidden, block_mask=edited)


@pytest.mark.parametrize("journey", JOURNEYS)
def test_lists_that_nobody_was_given_are_not_compared(device, journey, monkeypatch):
    with torch.inference_mode():
        blocks = foveate.create_block_mask(masks.causal, 1, 1, 200, 200, device)
    blocks = journey(blocks)
    assert all("sparsity" in show(blocks) for show in (str, repr))
    monkeypatch.setattr(torch, "cat", None)
    assert lists_in_force(blocks) == []


@pytest.mark.parametrize("alias", [copy.copy, lambda blocks: blocks.to(blocks.q_indices.device)])
@pytest.mark.parametrize("compiled", [False, True])
def test_an_edit_through_another_mask_or_by_compiled_code(device, alias, compiled):
    blocks = foveate.create_block_mask(foveate.noop_mask, 1, 1, 200, 200, device, 100)
    if compiled:
        edit = lambda mask: mask.full_kv_num_blocks[0, 0, :1].zero_()
        torch.compile(edit, fullgraph=True, backend="aot_eager")(alias(blocks))
    else:
        hide_first_rows(alias(blocks))
    check(make_qkv(device), mask_mod=lambda b, h, q, kv: q >= 100, block_mask=blocks)


def replace(name, value):
    return lambda blocks: setattr(blocks, name, value(blocks)) or blocks


def sliced(blocks):
    part = blocks[:, :, :]
    part.mask_mod = blocks.mask_mod
    return part


@pytest.mark.parametrize(
    "change",
    [
        replace("full_kv_indices", lambda blocks: blocks.full_kv_indices.long()),
        replace("mask_mod", lambda blocks: masks.causal),
        sliced,
    ],
)
def test_lists_rule_in_a_mask_that_was_put_together_anew(device, change):
    mask_mod = Documents(device)
    blocks = change(foveate.create_block_mask(mask_mod, 2, None, 256, 256, device))
    mask_mod.ids[:, 90:] = 1
    check(make_qkv(device, L=256), mask_mod=foveate.noop_mask, block_mask=blocks.to(device))


@pytest.mark.gpu
def test_a_replay_follows_the_function_and_then_edited_lists():
    qkv, mask_mod = make_qkv("cuda"), Documents("cuda")
    blocks = foveate.create_block_mask(mask_mod, None, None, 200, 200, "cuda", 100)
    foveate.flex_attention(*qkv, block_mask=blocks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = foveate.flex_attention(*qkv, block_mask=blocks)
    mask_mod.ids[1, 90:] = 1
    graph.replay()
    torch.testing.assert_close(out, foveate.flex_attention(*qkv, mask_mod=mask_mod))
    hide_first_rows(blocks)
    graph.replay()
    assert not out[:, :, :100].any()
    assert out[:, :, 100:].any()


@pytest.mark.parametrize("create", [foveate.create_block_mask, listed])
def test_rows_past_the_querys_end_are_ignored(device, create):
    blocks = create(per_head, 2, 2, 512, 512, device, 64)
    blocks.seq_lengths = (70, 512)
    check_gradients(make_qkv(device, L=70, S=512), mask_mod=per_head, block_mask=blocks)
    blocks.seq_lengths = (513, 512)
    with pytest.raises(ValueError, match="9 or more"):
        foveate.flex_attention(*make_qkv(device, L=513, S=512), block_mask=blocks)


def test_a_mask_that_fitted_one_call_is_checked_for_another(device):
    mask = foveate.create_block_mask(foveate.masks.causal, 2, None, 8, 8, device)
    attend = lambda **sizes: foveate.flex_attention(*make_qkv(device, **sizes), block_mask=mask)
    for sizes, message in (({"L": 9}, "lengths"), ({"S": 9}, "lengths"), ({"B": 3}, "shape")):
        attend(L=8)
        with pytest.raises(ValueError, match=message):
            attend(**{"L": 8} | sizes)
    mask.seq_lengths = (8, 7)
    with pytest.raises(ValueError, match="lengths"):
        attend(L=8)


def test_all_of_pytorchs_names_are_exported():
    assert set(pytorch.__all__) <= set(foveate.__all__) <= set(vars(foveate))


@pytest.mark.parametrize(("L", "S"), [(0, 200), (200, 0)])
def test_empty_lengths(device, L, S):
    blocks = foveate.create_block_mask(masks.causal, None, None, L, S, device)
    assert not blocks.kv_num_blocks.any()
    assert not blocks.q_num_blocks.any()
    assert not foveate.flex_attention(*make_qkv(device, L=L, S=S), block_mask=blocks).any()
