import subprocess
import sys

import pytest
import torch

import foveate
from foveate import masks
from foveate._cli import main
from foveate._tune import results, trials
from reference import check, check_both_passes, check_gradients, deterministic, make_qkv

pytestmark = pytest.mark.gpu


def test_both_passes_are_tuned_once_and_disturb_nothing(caplog):
    qkv = make_qkv("cuda", 4, 8, 900, E=128, Hkv=4)
    copies, random_state = [t.clone() for t in qkv], torch.cuda.get_rng_state()
    with foveate.autotune():
        check_gradients(qkv, mask_mod=masks.causal)
        stored = results.stored()
        check_gradients([t[:, :, :800] for t in qkv], mask_mod=masks.causal)
    assert results.stored() == stored
    assert not caplog.messages
    assert all(map(torch.equal, qkv, copies))
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    for backward, result in zip((True, False), stored, strict=True):
        report = foveate.explain(*qkv, enable_gqa=True, mask_mod=masks.causal, backward=backward)
        assert (report.config, report.why_config) == (result["config"], "tuned")


def test_another_process_uses_what_the_command_stored(capsys):
    main(["tune", "--shape", "2", "8", "2", "1", "5000", "128"])
    assert "1 new results" in capsys.readouterr().out
    code = """if True:
        import foveate, torch
        q, k = (torch.ones(2, h, n, 128).bfloat16().cuda() for h, n in ((8, 1), (2, 4200)))
        print(foveate.explain(q, k, k, enable_gqa=True).why_config)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "tuned\n"


def test_a_candidate_that_writes_nothing_never_wins(monkeypatch, caplog):
    steer, qkv = trials.GpuTrials._steer, make_qkv("cuda", 2, 2, 1, 5000, 128)
    default = foveate.explain(*qkv).config

    def lazily(self, *, key="", trial="", surveys=False):
        return steer(self, key=key, trial=trial, surveys=surveys or trial != default)

    monkeypatch.setattr(trials.GpuTrials, "_steer", lazily)
    with foveate.autotune():
        check(qkv)
    assert [result["config"] for result in results.stored()] == [default]
    assert "its result differs" in caplog.text


def test_deterministic_pinned_and_captured_calls_are_not_tuned():
    qkv = make_qkv("cuda")
    foveate.flex_attention(*qkv)
    with foveate.autotune():
        with deterministic():
            check(qkv)
        check(qkv, config=foveate.explain(*qkv).configs[-1])
        with pytest.warns(UserWarning, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            foveate.flex_attention(*qkv)
    assert results.stored() == []


@pytest.mark.parametrize(("part", "launches"), [("indexer", 1), ("attention", 2), ("loss", 4)])
def test_the_deepseek_kernels_are_tuned(part, launches, caplog):
    shapes = (1, 40, 64, 576), (1, 3000, 1, 576), (1, 40, 64, 128), (1, 3000, 128)
    q, kv, *index = (torch.randn(s, device="cuda").bfloat16().requires_grad_() for s in shapes)
    index.append(torch.rand(1, 40, 64, device="cuda") / 99)
    indices = torch.randint(3000, (1, 40, 512), device="cuda", dtype=torch.int32)

    def run():
        if part == "indexer":
            return [foveate.indexer_topk(*index, 512, q_offset=2960)]
        if part == "attention":
            out = foveate.sparse_mla(q, kv, indices, q_offset=2960)[0]
            return out.detach(), *torch.autograd.grad(out, (q, kv), q[..., :512].detach())
        loss = foveate.indexer_loss(*index, indices, q, kv, q_offset=2960)
        return loss.detach()[None], *torch.autograd.grad(loss, index[:2])

    expected = run()
    with foveate.autotune():
        assert all(map(trials.agree, run(), expected))
    assert len(results.stored()) == launches
    assert not caplog.messages


def test_both_launches_of_paged_attention_are_tuned(caplog):
    ints = lambda values: torch.tensor(values, dtype=torch.int32, device="cuda")
    q, cache = (torch.randn(s, device="cuda").bfloat16() for s in [(301, 4, 256), (90, 16, 2, 256)])
    inputs = q, cache, cache, ints(range(90)).view(2, 45), ints([700, 333])
    run = lambda: foveate.paged_attention(*inputs, cu_seqlens_q=ints([0, 1, 301]))
    expected = run()
    with foveate.autotune():
        assert trials.agree(run(), expected)
    assert len(results.stored()) == 2
    assert not caplog.messages


def pinned(config, **options):
    options |= {"enable_gqa": True, "return_lse": True, "kernel_options": {"config": config}}
    return lambda *qkv: foveate.flex_attention(*qkv, **options)


@pytest.mark.hopper
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("tasks", [7, 65535, 65538])
def test_tiles_per_block(tasks):
    qkv = make_qkv("cuda", tasks, 1, 9, 20, 64)
    mask_mod = lambda b, h, q, kv: kv <= q + b % 11
    for tiles in (1, 5, 1000):
        config = f"64x64-s2-regs-b2,tiles={tiles}; dqkv-128x128-s2,tiles={tiles}"
        check_both_passes(pinned(config, mask_mod=mask_mod), qkv, mask_mod=mask_mod)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "settings", ["splits=5", "splits=40,tiles=3", "group=1", "group=7,usage=2"]
)
def test_settings_change_no_result(settings):
    check(
        make_qkv("cuda", 5, 6, 700, Hkv=3),
        mask_mod=masks.causal,
        config=f"64x64-s2-regs-b2,{settings}",
    )


@pytest.mark.parametrize("E", [64, 128, 256])
def test_every_backward_configuration(E):
    qkv = make_qkv("cuda", 6, 8, 700, 650, E, Hkv=4)
    mask_mod = lambda b, h, q, kv: (kv <= q - 200) & (q - kv < 230 + 100 * b)
    for config in foveate.explain(*qkv, enable_gqa=True, mask_mod=mask_mod, backward=True).configs:
        check_both_passes(pinned(config, mask_mod=mask_mod), qkv, mask_mod=mask_mod)
