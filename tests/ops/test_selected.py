import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from reference import INF, deterministic, make_qkv
from selected_reference import check_selected, make_lists

# Heads, key heads, groups of lists, head size, block size, count.
MODELS = {
    "minimax": (32, 2, 2, 128, 128, 16),
    "nsa": (16, 1, 1, 128, 64, 16),
    "blocks_of_32": (16, 2, 2, 128, 32, 24),
    "blocks_of_16": (24, 2, 2, 128, 16, 40),
    "qwen": (24, 2, 1, 256, 4, 512),
}


def check_form(device, form, L, S=None, *, B=1, Ev=None, dtype=torch.bfloat16, **options):
    H, Hkv, groups, E, block, count = form
    qkv = make_qkv(device, B, H, L, S, E, Hkv=Hkv, Ev=Ev, dtype=dtype)
    indices = make_lists(device, B, groups, L, -(-(S or L) // block), count)
    check_selected(qkv, indices, block_size=block, **options)


def make_v4(device, L, S, tokens, H=16, E=512, dtype=torch.bfloat16):
    q, entries, _ = make_qkv(device, 1, H, L, S // tokens, E, Hkv=1, dtype=dtype)
    recent = torch.randn(1, 1, S, E, device=device).to(dtype)
    options = {"window": 128, "tokens_per_key": tokens, "sinks": torch.randn(H, device=device)}
    return [q, entries, entries, recent, recent], options


@pytest.mark.parametrize("name", MODELS)
def test_shape_of_a_model(device, name):
    *form, count = MODELS[name]
    check_form(device, (*form, count // 6), 23, 300, both_modes=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_model_at_length(name):
    check_form("cuda", MODELS[name], 2100, both_modes=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_model_decodes(name):
    check_form("cuda", MODELS[name], 1, 9000, B=2, window=200)


@pytest.mark.parametrize(("tokens", "count"), [(4, 20), (32, None)], ids=["selected", "all"])
def test_shape_of_deepseek_v4(device, tokens, count):
    tensors, options = make_v4(device, 19, 260, tokens)
    indices = count and make_lists(device, 1, 1, 19, 260 // tokens, count)
    check_selected(tensors, indices, both_modes=bool(count), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("L", "H"), [(1, 64), (1500, 24)])
def test_deepseek_v4_at_length(L, H):
    tensors, options = make_v4("cuda", L, 3000, 4, H)
    check_selected(tensors, make_lists("cuda", 1, 1, L, 750, 512), **options)


@pytest.mark.parametrize(
    ("E", "Ev", "dtype"),
    [
        (5, 1, torch.bfloat16),
        (72, 200, torch.float16),
        (512, 512, torch.bfloat16),
        (40, 24, torch.float32),
        (512, 504, torch.float32),
    ],
    ids=str,
)
def test_shape_of_the_heads(device, E, Ev, dtype):
    check_form(device, (70, 1, 1, E, 7, 9), 5, 150, Ev=Ev, dtype=dtype, both_modes=E == 72)


@settings(max_examples=25)
@given(data=st.data())
def test_any_sizes_and_options(device, data):
    between = lambda least, most: data.draw(st.integers(least, most))
    one_of = lambda *choices: data.draw(st.sampled_from(choices))
    B, Hkv, L, S = between(1, 3), between(1, 3), between(1, 20), between(1, 200)
    H, block = Hkv * one_of(1, 3, 12), one_of(1, 3, 16, 64, 500)
    q = torch.randn(B, H, L, 64, device=device).bfloat16()
    keys_are_values, has_local = one_of(False, True), one_of(False, True)
    tensors = [q]
    for length in [S, between(1, 200)][: 1 + has_local]:
        _, k, v = make_qkv(device, one_of(1, B), Hkv, 1, length)
        tensors += [k, k if keys_are_values else v]
    lists = make_lists(device, one_of(1, B), one_of(1, Hkv, H), L, -(-S // block), between(0, 40))
    offsets = [torch.randint(-5, 2 * S, (B, L)[:axes], device=device) for axes in range(3)]
    # Without lists, each mask would cost a GPU its own kernels.
    lists = one_of(lists, lists.long(), None if device == "cpu" else lists)
    window = one_of(0, 1, 64, 70, 2**31 - 1)
    with deterministic(one_of(False, True)):
        check_selected(
            tensors,
            lists,
            block_size=block,
            causal=one_of(True, False),
            q_offset=one_of(None, between(-5, 2 * S), *offsets),
            window=window,
            tokens_per_key=one_of(1, 3) if has_local or not window else 1,
            sinks=one_of(None, torch.randn(H, device=device)),
        )


@pytest.mark.parametrize("scale", [0.0, -0.1, 3.0])
def test_scale(device, scale):
    check_form(device, (4, 2, 2, 64, 16, 4), 9, 100, scale=scale)


@pytest.mark.parametrize("keys", [300, 70_000])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_wild_entries_in_strided_lists(device, keys, dtype):
    indices = make_lists(device, 1, 1, 700, keys, 3, dtype).mT
    limits = torch.iinfo(dtype)
    wild = [limits.min, limits.max, -2, keys, keys - 1, 2**30] + [2**32 + 5] * (limits.bits > 32)
    indices[..., 5 : 5 + len(wild)] = torch.tensor(wild)
    check_selected(make_qkv(device, 1, 2, 3, keys, Hkv=1), indices)


@pytest.mark.parametrize("offset", [-(2**63), 2**63 - 1])
def test_wild_positions(device, offset):
    qkv, indices = make_qkv(device, 1, 2, 9, 50), make_lists(device, 1, 1, 9, 50, 30)
    for lists in (indices, None) if device == "cpu" else (indices,):
        attend = lambda **more: foveate.selected_attention(*qkv, lists, **more)  # noqa: B023
        expected = attend(q_offset=1000, window=4) * (offset > 0)
        for given_as in (offset, torch.tensor([offset], device=device)):
            torch.testing.assert_close(attend(q_offset=given_as, window=4), expected)


def test_strided_inputs(device):
    q, k, v = (t.transpose(1, 2) for t in make_qkv(device, 2, 40, 2, E=130))
    check_selected([q[..., 1:65], k[..., :128:2], v[..., :64]], make_lists(device, 2, 2, 40, 5, 3))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_offsets_past_2_to_the_31():
    memory = torch.empty(40, 2**26, dtype=torch.bfloat16, device="cuda")
    q, k, v = (memory[None, None, :, at : at + 64].normal_() for at in (0, 64, 128))
    check_selected([q, k, v], make_lists("cuda", 1, 1, 40, 10, 4), block_size=4)


@pytest.mark.gpu
def test_a_replay_sees_new_lists_and_positions():
    qkv, indices = make_qkv("cuda", 2, 4, 1, 5000, Hkv=2), make_lists("cuda", 2, 2, 1, 313, 40)
    offsets = torch.tensor([10, 2000], device="cuda")
    attend = lambda: foveate.selected_attention(*qkv, indices, block_size=16, q_offset=offsets)
    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    indices.random_(313), offsets.add_(2500)
    graph.replay()
    assert torch.equal(out, attend())


@pytest.mark.parametrize(
    "sizes", [{"B": 0}, {"L": 0}, {"S": 0}, {"count": 0}, {"entry": -1}], ids=str
)
def test_without_pairs_all_is_zero(device, sizes):
    B, L, S, count, entry = ({"B": 2, "L": 5, "S": 40, "count": 3, "entry": 0} | sizes).values()
    qkv = [t.requires_grad_() for t in make_qkv(device, B, 2, L, S)]
    indices = torch.full((B, 1, L, count), entry, device=device)
    out, lse = foveate.selected_attention(*qkv, indices, block_size=16, return_lse=True)
    assert out.shape == (B, 2, L, 64)
    assert (lse == -INF).all()
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), qkv)))


def test_a_window_needs_no_selected_keys(device):
    tensors, options = make_v4(device, 3, 3, 4, E=64)
    check_selected(tensors, make_lists(device, 1, 1, 3, 0, 2), **options)


def test_a_key_and_a_value_in_the_same_memory_get_gradients_of_their_own(device):
    q, k, _ = make_qkv(device, 1, 4, 9, 60, Hkv=1)
    check_selected([q, k, k.detach()], make_lists(device, 1, 1, 9, 15, 6), block_size=4)


def test_doubtful_rows(device):
    q, k, v = make_qkv(device, 1, 16, 40, 200, Hkv=2)
    indices = make_lists(device, 1, 2, 40, 13, 8)
    check_selected([q, k + 4, v + 30], indices, block_size=16)
    check_selected([q + 8, k + 8, v], indices, block_size=16)
    indices[:, :, ::2] = -1
    check_selected([q, k + 4, v + 30], indices, block_size=16)


def test_gradients_of_unlike_sizes_are_each_exact_in_fixed_point(device):
    q, k, v = make_qkv(device, 1, 20, 30, 60, 40, Hkv=1, Ev=24, dtype=torch.float32)
    with deterministic():
        check_selected([q, k, v * 1e6], make_lists(device, 1, 1, 30, 15, 6), block_size=4)


@pytest.mark.parametrize("block", [4, 64])
def test_gradients_repeat_bitwise(device, block):
    L = 100 if device == "cpu" else 3000
    qkv = [t.requires_grad_() for t in make_qkv(device, 1, 16, L, E=128, Hkv=1)]
    indices, d_out = make_lists(device, 1, 1, L, L // block, 8), torch.randn_like(qkv[0])
    attend = lambda: foveate.selected_attention(*qkv, indices, block_size=block)
    with deterministic():
        first, *others = (torch.autograd.grad(attend(), qkv, d_out) for _ in range(3))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@pytest.mark.parametrize(
    ("device", "count"), [("cpu", 4), ("cpu", None), pytest.param("cuda", 4, marks=pytest.mark.gpu)]
)
def test_it_compiles_whole(device, count):
    tensors, options = make_v4(device, 9, 40, 4, H=2, E=60)
    q, entries, _, recent, _ = (t.requires_grad_() for t in tensors)
    indices = count and make_lists(device, 1, 1, 9, 10, count)

    def attend(q, entries, recent):
        local = recent, recent
        return foveate.selected_attention(q, entries, entries, indices, local=local, **options)

    def run(attend):
        out = attend(q, entries, recent)
        return out, *torch.autograd.grad(out, (q, entries, recent), torch.ones_like(out))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=bool(count))
    with deterministic():
        torch.testing.assert_close(run(compiled), run(attend), rtol=0, atol=0)


zeros = lambda *shape: torch.zeros(shape, dtype=torch.bfloat16)
BAD = [
    (TypeError, "indices", {"indices": torch.zeros(2, 2, 9, 3)}),
    (TypeError, "indices", {"indices": [[0]]}),
    *[
        (ValueError, "indices", {"indices": torch.zeros(shape, dtype=torch.int32)})
        for shape in [(2, 3, 9, 3), (2, 2, 8, 3), (3, 2, 9, 3), (2, 9, 3), (2, 2, 9, 3, 1)]
    ],
    (ValueError, "key", {"key": zeros(2, 2, 30, 15)}),
    (ValueError, "value", {"value": zeros(2, 2, 29, 16)}),
    (ValueError, "value", {"value": zeros(2, 2, 30, 513)}),
    (TypeError, "value", {"value": torch.zeros(2, 2, 30, 16)}),
    (ValueError, "query", {"query": zeros(2, 5, 9, 16)}),
    (ValueError, "block_size", {"block_size": 0}),
    (TypeError, "block_size", {"block_size": 2.0}),
    (ValueError, "window", {"window": -1}),
    (ValueError, "tokens_per_key", {"tokens_per_key": 0}),
    (ValueError, "tokens_per_key", {"tokens_per_key": 2, "window": 3}),
    (TypeError, "local", {"local": zeros(2, 2, 30, 16)}),
    (ValueError, "local's key", {"local": (zeros(2, 1, 7, 16), zeros(2, 1, 7, 16))}),
    (ValueError, "local's value", {"local": (zeros(2, 2, 7, 16), zeros(2, 2, 8, 16))}),
    (TypeError, "q_offset", {"q_offset": torch.zeros(2)}),
    (ValueError, "q_offset", {"q_offset": torch.zeros(9, dtype=torch.int32)}),
    (ValueError, "sinks", {"sinks": torch.zeros(2)}),
    (ValueError, "scale", {"scale": INF}),
]


@pytest.mark.parametrize(("error", "name", "change"), BAD)
def test_bad_input_is_refused_by_name(error, name, change):
    tensors = {
        "query": zeros(2, 4, 9, 16),
        "key": zeros(2, 2, 30, 16),
        "value": zeros(2, 2, 30, 16),
    }
    for indices in (make_lists("cpu", 2, 2, 9, 30, 3), None):
        with pytest.raises(error, match=f"^{name} "):
            foveate.selected_attention(**tensors | {"indices": indices} | change)
