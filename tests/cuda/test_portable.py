"""The kernels for sm_80 and later. Set FOVEATE_PORTABLE to run all other GPU tests on them too."""

import pytest
import torch

import foveate
from foveate import masks
from reference import check, check_gradients, deterministic, make_qkv
from sparse_reference import check_sparse, make_sparse

gpu = pytest.mark.gpu
KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}
ragged_rows = lambda b, h, q, kv: (kv <= q - 100) & (q - kv < 130 + 100 * b)


@pytest.fixture(params=["1", "sm_86"])
def forced(request, monkeypatch):
    monkeypatch.setenv("FOVEATE_PORTABLE", request.param)


def explain(arch, E, dtype, backward):
    q = torch.empty(E, dtype=dtype).expand(4, 16, 4096, E)
    return foveate.explain(q, q, q, mask_mod=masks.causal, arch=arch, backward=backward)


@pytest.mark.parametrize("arch", KIB)
def test_it_compiles_for_each_architecture(arch):
    for backward in (False, True):
        report = explain(arch, 128, torch.bfloat16, backward)
        assert report.backend == "portable"
        assert report.shared_bytes <= KIB[arch] * 1024
        assert report.spilled_bytes <= 128
    some = [] if arch == "sm_86" else ["decode", "backward", "indexer, e4m3"]
    reports = foveate._core.compile_sparse_kernels(arch, some)
    assert len(reports) >= 3
    assert max(spilled for spilled, _ in reports.values()) <= 128


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_widest_heads_fit_the_smallest_cards(dtype):
    for backward in (False, True):
        assert explain("sm_86", 512, dtype, backward).shared_bytes <= 99 * 1024


@pytest.mark.parametrize(
    ("arch", "E", "forward", "backward"),
    [
        ("sm_80", 64, "128x64-s2-w4", "dqkv-128x32-w4-s2"),
        ("sm_80", 128, "128x64-w4", "dqkv-128x64-w8-s1-pair"),
        ("sm_80", 256, "128x64-w8", "dqkv-64x64-w8-s1-pair"),
        ("sm_100", 128, "128x64-s2-w4", "dqkv-128x64-w8-s2-pair"),
        ("sm_100", 256, "128x64-s2-w8", "dqkv-64x64-w8-s2-pair"),
    ],
)
def test_the_rules_follow_shared_memory(arch, E, forward, backward):
    configs = [explain(arch, E, torch.bfloat16, b).config for b in (False, True)]
    assert configs == [forward, backward]


def test_deterministic_gradients_take_separate_launches():
    with deterministic():
        assert explain("sm_80", 256, torch.bfloat16, True).config.startswith(
            "dkv-64x64-w8-s1-pair +"
        )


def test_a_configuration_may_fill_shared_memory():
    report = explain("sm_86", 256, torch.bfloat16, False)
    assert (report.config, report.shared_bytes) == ("64x64-w4", 99 * 1024)


@pytest.mark.parametrize(
    ("E", "config"),
    [
        (64, "dqkv-128x64-w8-s2"),
        (96, "dqkv-64x32-w4-s2"),
        (128, "dqkv-64x64-w8-s1-pair"),
    ],
)
def test_fp32_gradients_keep_to_their_registers(E, config):
    report = explain("sm_90a", E, torch.float32, True)
    assert report.config == config
    assert report.spilled_bytes <= 128


def test_the_setting(monkeypatch):
    q = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16)
    for value, backend in (("0", "hopper"), ("1", "portable")):
        monkeypatch.setenv("FOVEATE_PORTABLE", value)
        assert foveate.explain(q, q, q, arch="sm_90a").backend == backend
    monkeypatch.setenv("FOVEATE_PORTABLE", "yes")
    with pytest.raises(
        ValueError, match='FOVEATE_PORTABLE is "yes" but must be one of 0, 1, sm_80'
    ):
        foveate.explain(q, q, q, arch="sm_90a")


@gpu
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("backward", [False, True])
def test_every_configuration(monkeypatch, share, backward):
    monkeypatch.setenv("FOVEATE_PORTABLE", "1")
    qkv = make_qkv("cuda", 3, 8, 400, 350, 96, Hkv=4)
    for config in foveate.explain(*qkv, enable_gqa=True, backward=backward).configs[share::4]:
        if backward:
            leaves = [t.detach().requires_grad_() for t in qkv]
            found, expected = (
                torch.autograd.grad(
                    foveate.flex_attention(
                        *leaves, enable_gqa=True, mask_mod=ragged_rows, kernel_options={"config": c}
                    ),
                    leaves,
                    qkv[0],
                )
                for c in (config, None)
            )
            torch.testing.assert_close(found, expected, atol=0.04, rtol=0.02)
        else:
            check(qkv, mask_mod=ragged_rows, config=config)


@gpu
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize(
    "config", ["dqkv-128x64-w4-s2", "dqkv-128x64-w8-s2-pair", "dqkv-64x64-w8-s1-pair"]
)
def test_steps_in_two_parts(monkeypatch, config, learned):
    """With gathered runs, or with sums along diagonals, which rule those out."""
    monkeypatch.setenv("FOVEATE_PORTABLE", "1")
    q, k, v = (t.requires_grad_() for t in make_qkv("cuda", 2, 4, 330, 300, Hkv=2))
    bias = torch.randn(4, 630, device="cuda", requires_grad=learned)
    table = torch.rand(21, 19, device="cuda") < 0.5
    leaves = [q, k, v, bias] if learned else [q, k, v]

    def gradients(config):
        torch.manual_seed(0)
        out = foveate.flex_attention(
            q,
            k,
            v,
            lambda s, b, h, q, kv: s + bias[h, q - kv + 300],
            mask_mod=lambda b, h, q, kv: table[q // 16, kv // 16],
            enable_gqa=True,
            dropout_p=0.2,
            kernel_options={"config": config},
        )
        return torch.autograd.grad(out, leaves, q.detach())

    expected = gradients("dqkv-64x64-w4-s2")
    torch.testing.assert_close(gradients(config), expected, atol=0.04, rtol=0.02)


@gpu
@pytest.mark.parametrize(
    ("dtype", "E", "Ev"),
    [
        (torch.bfloat16, 128, 128),
        (torch.float16, 31, 72),
        (torch.float16, 250, 256),
        (torch.bfloat16, 512, 512),
        (torch.float16, 300, 40),
        (torch.float32, 64, 64),
        (torch.float32, 128, 128),
        (torch.float32, 33, 270),
        (torch.float32, 512, 512),
    ],
    ids=str,
)
def test_dtypes_and_head_sizes(forced, dtype, E, Ev):
    qkv = make_qkv("cuda", 2, 24, 300, 270, E, Hkv=6, Ev=Ev, dtype=dtype)
    check(qkv, mask_mod=ragged_rows, max_scores=True)
    check_gradients(qkv, mask_mod=ragged_rows)


@gpu
@pytest.mark.parametrize("E", [160, 256])
def test_warps_that_trade_weights_follow_each_others_maximum(monkeypatch, E):
    """Early keys come last, and outweigh all before them in every other strip."""
    monkeypatch.setenv("FOVEATE_PORTABLE", "1")
    qkv = make_qkv("cuda", 2, 4, 300, 700, E, Hkv=2)
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs 227 KiB of shared memory")
    score_mod = lambda score, b, h, q, kv: score - 0.5 * (q // 16 % 2) * kv
    check(qkv, score_mod, ragged_rows, config="128x64-s2-w8")
    check(qkv, score_mod, config="128x64-s2-w8")


@gpu
def test_fp32_keeps_its_accuracy_over_long_sums_and_in_functions():
    q, k, v = make_qkv("cuda", 1, 2, 40, 30000, dtype=torch.float32)
    table = torch.randn(2, 19, device="cuda")
    make_score = lambda t: lambda s, b, h, q, kv: 5 * (s / 5).tanh() + t[h, (q - kv) % 19].sin()
    check([q, k, v + 3], make_score(table))
    check_gradients([q, k, v, table], make_score)


@gpu
def test_a_learned_bias_on_wide_heads(forced):
    inputs = [*make_qkv("cuda", E=320), torch.randn(2, 400, device="cuda")]
    check_gradients(inputs, lambda t: lambda s, b, h, q, kv: s + t[h, q - kv + 200], masks.causal)


@gpu
@pytest.mark.parametrize("exact", [False, True])
def test_sparse_mla(forced, exact):
    with deterministic(exact):
        check_sparse(*make_sparse("cuda", B=2, H=70, topk=129), q_offset=100)
