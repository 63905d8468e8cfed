import dataclasses
import json
from functools import partial

import pytest
import torch

import foveate
from foveate._bench import (
    batches,
    blocks,
    command,
    deepseek,
    jvp,
    latency,
    reference,
    report,
    selected,
    throughput,
)
from foveate._bench.workloads import Workload
from foveate._cli import main

SMALL = Workload(1, 2, 2, 130, 130, 16, foveate.masks.causal, dtype=torch.float32)


def test_info(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert all(
        word in printed for word in (foveate.__version__, "baseline", "NVRTC", "Kernel cache")
    )


def test_bench_writes_a_table_a_chart_and_the_timings(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "workloads", lambda device: {"small": SMALL})
    chart, timings = tmp_path / "a chart.png", tmp_path / "timings.json"
    main(["bench", "--device=cpu", "--no-peers", f"--chart={chart}", f"--json={timings}"])
    assert "small" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")
    (row,) = json.loads(timings.read_text())["rows"]
    assert row["work"] * 1e9 == pytest.approx(4 * 16 * 2 * (130 * 131 // 2))
    assert set(row["seconds"]) == {"Foveate", "Foveate, mask_mod="}


def test_bench_times_the_host_alone(tmp_path, capsys):
    pytest.importorskip("transformers")
    main(["bench", "--host", "--device=cpu", f"--json={tmp_path / 'host.json'}"])
    seconds = json.loads((tmp_path / "host.json").read_text())["host_seconds"]
    printed = capsys.readouterr().out
    assert len(seconds) == 5
    assert all(name in printed and each > 0 for name, each in seconds.items())
    ours, sdpa = (call()[0] for call in latency.decode_calls("cpu").values())
    torch.testing.assert_close(ours, sdpa, atol=2e-2, rtol=2e-2)


def test_bench_checks_gradients(monkeypatch):
    row = throughput.measure("small", SMALL, "cpu", 1, with_peers=False, backward=True)
    assert row.work * 1e9 == pytest.approx(2.5 * 4 * 16 * 2 * (130 * 131 // 2))
    monkeypatch.setattr(foveate, "flex_attention", lambda q, k, v, *_, **__: q + k + v)
    with pytest.raises(reference.WrongResultError):
        throughput.measure("small", SMALL, "cpu", 1, with_peers=False, backward=True)


def test_a_wrong_result_is_never_timed(monkeypatch):
    monkeypatch.setattr(foveate, "flex_attention", lambda q, *_, **__: q)
    with pytest.raises(reference.WrongResultError):
        throughput.measure("small", SMALL, "cpu", 1, with_peers=False)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("prefill_h16", "sparse_mla"),
        ("dense_h16", "mla_decode"),
        *[(f"indexer_{n}32k", "indexer_topk") for n in ("", "qwen_", "minimax_")],
    ],
)
def test_deepseek_rows_are_checked(name, function, monkeypatch):
    measure = partial(deepseek.workloads("cpu")[name], name, "cpu", 1, False, queries=4)
    assert set(measure().seconds) == {"Foveate"}
    right = getattr(foveate, function)
    monkeypatch.setattr(
        foveate,
        function,
        lambda q, k, *rest, **options: right(
            q, k.view(torch.uint8).roll(129, 1).view(k.dtype), *rest, **options
        ),
    )
    with pytest.raises(reference.WrongResultError):
        measure()


def test_batches_are_checked(tmp_path, capsys, monkeypatch):
    small = batches.Batch((4, 2, 16), [1, 3, 40], [90, 70, 80], shared_prefix=32, e4m3=True)
    assert small.cache_bytes() == (240 - 64) * 2 * 2 * 16
    monkeypatch.setattr(batches, "batches", lambda device: {"small": small, "other": small})
    words = ["bench", "--batches", "small", "--device=cpu", f"--chart={tmp_path / 'chart.png'}"]
    main([*words, "--around=2", "--rounds=1"])
    printed = capsys.readouterr().out
    assert "small.2" in printed
    assert "other" not in printed
    right = foveate.paged_attention
    monkeypatch.setattr(foveate, "paged_attention", partial(right, scale=1.0))
    with pytest.raises(reference.WrongResultError):
        batches.workloads("cpu")["small"]("small", "cpu", 1, False)


@pytest.mark.parametrize("name", ["nsa", "nsa_backward"])
def test_selected_rows_are_checked(name, monkeypatch):
    monkeypatch.setitem(selected.MODELS, "nsa", selected.Model(4, 2, 16, block=16, entries=3))
    measure = partial(selected.workloads("cpu")[name], name, "cpu", 1, True, length=96)
    pairs = 48 * 49 // 2 + 48 * 32 + 3 * (16 * 17 // 2)
    assert measure().work * 1e9 == pytest.approx(4 * 16 * 4 * pairs * (1 if name == "nsa" else 2.5))
    right = foveate.selected_attention
    monkeypatch.setattr(foveate, "selected_attention", partial(right, causal=False))
    with pytest.raises(reference.WrongResultError):
        measure()


def test_tangents_are_checked(monkeypatch):
    monkeypatch.setattr(jvp, "usual_workloads", lambda device: {"causal": SMALL})
    measure = partial(jvp.workloads("cpu")["causal"], "causal", "cpu", 1, True)
    assert set(measure().seconds) == {"Foveate", "forward alone"}
    right = foveate.flex_attention
    monkeypatch.setattr(foveate, "flex_attention", lambda q, *a, **k: right(q.detach(), *a, **k))
    with pytest.raises(reference.WrongResultError):
        measure()


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("blocks64", "block_sparse_attention"),
        ("seer", "block_sparse_attention"),
        ("block_mask", "create_block_mask"),
    ],
)
def test_block_rows_are_checked(name, function, monkeypatch):
    rows = blocks.workloads("cpu")
    (dense,) = rows["seer"].args
    rows["seer"] = partial(rows["seer"].func, dataclasses.replace(dense, q_len=2048, kv_len=2048))
    rows["blocks64"] = partial(rows["blocks64"], length=2048)
    measure = partial(rows[name], name, "cpu", 1, False)
    assert "Foveate" in measure().seconds
    right = getattr(foveate, function)
    wrong = {
        "block_sparse_attention": lambda q, k, v, table, **options: right(
            q, k, v, table.mT, **options
        ),
        "create_block_mask": lambda _, *sizes: right(foveate.masks.causal, *sizes),
    }
    monkeypatch.setattr(foveate, function, wrong[function])
    with pytest.raises(reference.WrongResultError):
        measure()


def test_the_geomean_takes_only_its_rows():
    rows = [
        throughput.Row("row", "TFLOP/s", 1, counted, {"Foveate": 1, "FlexAttention": seconds})
        for counted, seconds in ((True, 2), (True, 8), (False, 100))
    ]
    assert report.table(rows, "anything").caption.endswith("2 rows: 4.00x")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("nonsense", "choose from causal"),
        ("--rounds=0", "at least 1"),
        ("--chart=no/such/folder.png", "folder that exists"),
        ("--chart=chart.txt", "picture"),
        ("--vllm", "needs a GPU"),
    ],
)
def test_bad_arguments(argument, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--device=cpu", argument])
    assert message in capsys.readouterr().err
