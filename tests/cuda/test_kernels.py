import pytest
import torch

import foveate
from foveate import masks
from reference import assert_close, attention, check, make_qkv

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("E", [64, 128, 256])
@pytest.mark.parametrize("share", range(4))
def test_every_configuration(E, share):
    qkv = make_qkv("cuda", 6, 8, 700, 650, E, Hkv=4)
    # Rows with no tile, with one and with many, under more tasks than there are thread blocks.
    mask_mod = lambda b, h, q, kv: (kv <= q - 200) & (q - kv < 230 + 100 * b)
    for config in foveate.explain(*qkv, enable_gqa=True, mask_mod=mask_mod).configs[share::4]:
        check(qkv, mask_mod=mask_mod, config=config)


@pytest.mark.hopper
@pytest.mark.parametrize(("E", "length"), [(64, 700), (128, 1), (128, 600), (192, 500)])
def test_clusters_take_any_number_of_tiles(E, length):
    qkv = make_qkv("cuda", 7, 10, length, 650, E, Hkv=5)
    configs = [c for c in foveate.explain(*qkv, enable_gqa=True).configs if c.endswith("-c2")]
    for config in (configs[0], f"{configs[-1]},tiles=3"):
        check(qkv, config=config)


@pytest.mark.hopper
@pytest.mark.parametrize(("S", "ending"), [(1, ""), (129, "-c2"), (176, ""), (351, ""), (650, "")])
def test_wide_tiles_take_ragged_keys(S, ending):
    qkv, bias = make_qkv("cuda", 7, 10, 300, S, 128, Hkv=5), torch.randn(10, S, device="cuda")
    for score_mod in (None, lambda score, b, h, q, kv: score + bias[h, kv]):
        check(qkv, score_mod, config=f"128x176-s2-smem{ending}")


@pytest.mark.hopper
def test_wide_tiles_drop_the_same_weights():
    zeros, eye = torch.zeros(2, 2, 300, 16).cuda().half(), torch.eye(300, 128).cuda().half()
    kept = []
    for config in ("128x176-s2-smem", "128x128-s2-smem"):
        torch.manual_seed(0)
        value = eye.roll(100, 0).expand(2, 2, -1, -1)
        options = {"dropout_p": 0.5, "kernel_options": {"config": config}}
        kept.append(foveate.flex_attention(zeros, zeros, value, **options) > 0)
    assert torch.equal(*kept)
    assert kept[0].float().mean().item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("tasks", [65535, 65536, 65537])
@pytest.mark.parametrize("length", [2, 65])
def test_more_work_items_than_a_grid_axis_holds(tasks, length):
    mask_mod = lambda b, h, q, kv: kv <= q + b % 131
    check(make_qkv("cuda", tasks, 1, length, 130, 8), mask_mod=mask_mod)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("E", [128, 127])
def test_queries_and_outputs_past_2_to_the_31_elements(E):
    q = torch.randn(33, 8, 65536, E, device="cuda", dtype=torch.bfloat16)
    _, k, v = make_qkv("cuda", 33, 8, 1, 140, E)
    out = foveate.flex_attention(q, k, v)
    assert out.numel() > 2**31
    ends = [q[-1:, :, -1024:], k[-1:], v[-1:]]
    check(ends)
    torch.testing.assert_close(
        out[-1:, :, -1024:], foveate.flex_attention(*ends), atol=4e-3, rtol=1e-2
    )


@pytest.mark.xdist_group("large")
def test_keys_and_captured_tensors_past_2_to_the_31_elements():
    k = torch.randn(33, 8, 65536, 128, device="cuda", dtype=torch.bfloat16)
    q = torch.randn(33, 16, 2, 128, device="cuda", dtype=torch.bfloat16)
    bias = lambda table: lambda s, b, h, q, kv: s + 3 * table[b, h // 2, kv, q]
    mask_mod = lambda b, h, q, kv: kv > 65000
    assert foveate.explain(q, k, k, bias(k), enable_gqa=True).wide_integers
    out = foveate.flex_attention(q, k, k, bias(k), enable_gqa=True, mask_mod=mask_mod)
    last = k[-1:, :, 65001:].clone()
    check([q[-1:], last, last], bias(last))
    expected = foveate.flex_attention(q[-1:], last, last, bias(last), enable_gqa=True)
    torch.testing.assert_close(out[-1:], expected, atol=2e-2, rtol=2e-2)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("route", ["dqkv", "dkv"])
def test_gradients_past_2_to_the_31_elements(route):
    q = torch.randn(33, 8, 65536, 128, device="cuda", dtype=torch.bfloat16)
    # Two tiles of keys at most, since a sum of two shares is the same in either order.
    _, k, v = make_qkv("cuda", 33, 8, 1, 120, 128)
    configs = foveate.explain(q, k, v, backward=True).configs
    # One batch alone would be split among thread blocks, and so summed in another order.
    unsplit = {"config": next(c for c in configs if c.startswith(route)) + ",splits=1"}

    def gradients(*inputs):
        inputs = [t.detach().requires_grad_() for t in inputs]
        out = foveate.flex_attention(*inputs, kernel_options=unsplit)
        return torch.autograd.grad(out, inputs, inputs[0].detach())

    for whole, last in zip(gradients(q, k, v), gradients(q[-1:], k[-1:], v[-1:]), strict=True):
        assert torch.equal(whole[-1:], last)


def test_more_partial_tiles_than_there_is_room_to_store():
    q, k, v = make_qkv("cuda", 1, 4, 40000, 9001, 128)
    mask_mod = lambda b, h, q, kv: ((q * 7 + kv * 3) % 11 < 4) | (kv // 128 % 3 == 1)
    out = foveate.flex_attention(q, k, v, mask_mod=mask_mod)
    for start in (0, 20000, 39700):
        rows = q[:, :, start : start + 300]
        exact, plain = (
            attention(*[t.to(dtype) for t in (rows, k, v)], None, masks.shifted(mask_mod, start))[0]
            for dtype in (torch.float64, q.dtype)
        )
        assert_close(out[:, :, start : start + 300], exact, plain, q.dtype)


def test_the_longest_keys():
    q, k, v = make_qkv("cuda", 1, 1, 1, 1)
    longest = 2**31 - 1
    k, v = (t.expand(1, 1, longest, 64) for t in (k, v))
    out, lse = foveate.flex_attention(
        q, k, v, scale=0.0, mask_mod=lambda b, h, q, kv: kv >= longest - 300, return_lse=True
    )
    torch.testing.assert_close(out, v[:, :, :1])
    assert lse.exp().round().item() == 300


@pytest.mark.parametrize(
    "sizes", [(4, 16, 2000, 2000), (3, 8, 1, 9000), (64, 8, 130, 130)], ids=str
)
def test_a_thousand_calls_agree(sizes):
    qkv = make_qkv("cuda", *sizes, E=128)
    ids = torch.arange(sizes[3], device="cuda") // 300
    call = lambda: foveate.flex_attention(*qkv, mask_mod=lambda b, h, q, kv: ids[q] <= ids[kv])
    first = call()
    assert not sum((call() != first).any() for _ in range(1000))


@pytest.mark.parametrize("length", [1, 900])
def test_a_replay_sees_current_values(length):
    qkv = make_qkv("cuda", 8, 8, length, 900)
    limit = torch.full((8,), 100, device="cuda")
    mask_mod = lambda b, h, q, kv: kv < limit[b]

    def calls():
        blocks = foveate.create_block_mask(mask_mod, 8, None, length, 900)
        options = {"mask_mod": mask_mod}, {"block_mask": blocks}, {"mask_mod": masks.causal}
        return [foveate.flex_attention(*qkv, **option) for option in options]

    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = calls()
    for _ in range(2):
        limit += 350
        qkv[1].normal_()
        graph.replay()
        assert all(map(torch.equal, captured, calls()))


def test_a_call_never_waits_for_the_device():
    qkv, ids = make_qkv("cuda", 8, 8, 900), torch.arange(900, device="cuda") // 99

    def call():
        blocks = foveate.create_block_mask(masks.documents(ids), None, None, 900, 900)
        return foveate.flex_attention(*qkv, block_mask=blocks)

    expected = call()
    call()
    torch.cuda._sleep(2 * 10**9)
    (slept := torch.cuda.Event()).record()
    out = call()
    assert not slept.query()
    assert torch.equal(out, expected)


def test_streams_share_no_state():
    qkv = make_qkv("cuda", 8, 8, 1500)
    call = lambda width: foveate.flex_attention(*qkv, mask_mod=masks.sliding_window(width))
    expected = {width: call(width) for width in (100, 400, 700, 1000)}
    torch.cuda.synchronize()
    streams, results = {width: torch.cuda.Stream() for width in expected}, []
    for width, stream in [*streams.items()] * 20:
        with torch.cuda.stream(stream):
            results.append((width, call(width)))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[width]) for width, out in results)


def test_kept_plans_survive_being_pushed_out():
    qkv = make_qkv("cuda", 8, 8, 600)
    call = lambda width: foveate.flex_attention(
        *qkv, mask_mod=lambda b, h, q, kv: kv < width + b + h
    )
    expected = [call(width) for width in (130, 400)]
    for width in range(200):
        call(width * 3)
    assert all(map(torch.equal, expected, (call(130), call(400))))
    check(qkv, mask_mod=lambda b, h, q, kv: kv < 130 + b + h)
