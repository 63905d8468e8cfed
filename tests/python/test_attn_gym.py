"""Every mask and score function of the attn-gym package, against PyTorch's FlexAttention."""

import attn_gym.masks as gym_masks
import attn_gym.mods as gym_mods
import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import foveate
from reference import assert_close, make_qkv

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

B, H, N = 2, 4, 256


def masks(device):
    tensor = lambda values: torch.tensor(values, device=device)
    offsets, causal = tensor([0, 70, 73, 200, N]), gym_masks.causal_mask
    tiles = torch.rand(B, H, 8, 8, device=device).topk(3).indices
    filled = tensor([32, 5, 32, 17, 32, 32, 1, 32])
    tree = gym_masks.build_tree_ancestor_matrix([-1, *[n // 2 for n in range(N - 1)]], device)
    return {
        "causal_mask": causal,
        "batchify_mask_mod": (causal, 50),
        "generate_block_diffusion_mask": (N // 2, 8),
        "generate_dilated_sliding_window": (40, 3),
        "generate_doc_mask_mod": (causal, offsets),
        "generate_packed_causal_doc_mask_mod": (offsets,),
        "generate_vision_cross_attention_mask_mod": (
            tensor([[0, 90], [40, 200], [7, 9], [0, N]]),
            64,
        ),
        "generate_global_sliding_window": (9, torch.rand(N, device=device) < 0.02),
        "generate_jetspec_training_mask_mod": (40, 12),
        "generate_jetspec_tree_causal_mask_mod": (30, tree),
        "generate_natten": (16, 16, 5, 3),
        "generate_tiled_natten": (16, 16, 5, 5, 4, 4),
        "generate_morton_natten": (16, 16, 5, 5),
        "generate_prefix_lm_mask": (50,),
        "generate_shared_prefix_mask_mod": (offsets, tensor([0, 0, 2, 0])),
        "generate_sliding_window": (33,),
        "generate_sta_mask_mod_2d": ((12, 20), (12, 12), (4, 4), 16),
        "generate_sta_mask_mod_3d": ((4, 8, 8), (2, 6, 6), (2, 2, 2)),
        "generate_spatial_head_mask_mod": (16, 6, 40, 2, True, 8),
        "generate_temporal_head_mask_mod": (16, 6, 40, 1),
        "generate_vsa_mask_mod": (tiles, 32, filled),
    }


def mods(device):
    real = lambda *shape: torch.randn(shape, device=device)
    whole = lambda *shape: torch.randint(0, 4, shape, device=device)
    return {
        "generate_activation_score_mod": (),
        "generate_alibi_bias": (H,),
        "generate_graphormer_spatial_bias": (real(H, 4), whole(B, N, N)),
        "generate_graphormer_edge_bias": (real(H, 3, 4), whole(B, N, N, 3), whole(B, N, N)),
        "generate_mla_rope_score_mod": (real(B, H, N, 16), real(B, 1, N, 16), H, 0.25),
        "generate_sandwich_bias": (H, N, 32, device),
        "generate_tanh_softcap": (2,),
    }


def compare(device, score_mod=None, ours=None, theirs=None):
    qkv = make_qkv(device, B, H, N, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    with torch.compiler.set_stance("force_eager"):
        exact = attend_in_pytorch([t.double() for t in qkv], score_mod, theirs)
        plain = attend_in_pytorch(qkv, score_mod, theirs)
    assert_close(foveate.flex_attention(*qkv, score_mod, **ours or {}), exact, plain, qkv[0].dtype)


def attend_in_pytorch(qkv, score_mod, block_mask):
    return pytorch.flex_attention(*qkv, score_mod, block_mask)


@pytest.mark.parametrize("name", masks("cpu"))
def test_mask(device, name):
    arguments = masks(device)[name]
    mask_mod = arguments if callable(arguments) else getattr(gym_masks, name)(*arguments)
    ours, theirs = (
        m.create_block_mask(mask_mod, B, H, N, N, device, 16) for m in (foveate, pytorch)
    )
    assert torch.equal(ours.kv_indices, theirs.kv_indices)
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)
    compare(device, ours={"mask_mod": mask_mod}, theirs=theirs)


def test_a_block_mask_built_from_lists(device):
    tiles, size, filled = masks(device)["generate_vsa_mask_mod"]
    whole = pytorch.create_block_mask(
        gym_masks.generate_vsa_mask_mod(tiles, size, filled), B, H, N, N, device
    )
    compare(
        device,
        ours={"block_mask": gym_masks.create_vsa_block_mask(tiles, size, 8, filled)},
        theirs=whole,
    )


@pytest.mark.parametrize("name", mods("cpu"))
def test_score(device, name):
    compare(device, getattr(gym_mods, name)(*mods(device)[name]))


def test_a_custom_operator_inside_an_autograd_function(device):
    qkv = make_qkv(device)
    fast, plain = (gym_mods.generate_tanh_softcap(2, approx) for approx in (True, False))
    assert torch.equal(foveate.flex_attention(*qkv, fast), foveate.flex_attention(*qkv, plain))


def test_none_is_left_out():
    offered = {
        name
        for module in (gym_masks, gym_mods)
        for name in dir(module)
        if name.startswith("generate_")
    }
    assert offered <= {*masks("cpu"), *mods("cpu")}
