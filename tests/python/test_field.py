"""`foveate bench --field` and `--models`, on small rows and with made-up times."""

import collections
import itertools
import json
import multiprocessing
import pickle
import sys
import types
from functools import partial

import pytest
import torch
from failing_peers import dies_in_backward, exits, fails_when_timed

import foveate
from foveate._bench import (
    field,
    field_processes,
    field_rows,
    kernels,
    layers,
    models,
    peers,
    reference,
    report,
    throughput,
)
from foveate._bench.throughput import Row
from foveate._cli import main

SMALL = {name: field_rows.shrunk(case, 96) for name, case in field_rows.CASES.items()}


def in_fp32(name, **sizes):
    return SMALL[name].resized(SMALL[name].span, dtype=torch.float32, **sizes).workload("cpu")


def measure(workload, rivals=(), device="cpu"):
    contest = field.Contest("row", workload, device)
    contest.check(peers.chosen(rivals, device))
    return contest.time(1)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(throughput, "_seconds", lambda call, device: 1.0)


@pytest.mark.parametrize("name", SMALL)
def test_sdpa_and_foveate_agree_with_the_reference(name):
    workload = in_fp32(name)
    rows = measure(workload, ["math"])
    assert list(rows) == ["forward", "backward"][: 1 + workload.trains]
    refused = name.endswith(("packed", "local", "diffusion", "window"))
    for row in rows.values():
        assert list(row.seconds) == ["Foveate", "math"][: 2 - refused], row.failures


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "able"),
    [
        ("gpt2_dropout", {"flash", "efficient"}),
        ("chat_packed", {"flash"}),
        ("gemma_local", {"flash"}),
        ("swin", {"efficient"}),
        ("chunked_prefill", {"flash", "efficient"}),
    ],
)
def test_sdpa_back_ends_on_a_gpu(name, able):
    workload = field_rows.shrunk(field_rows.CASES[name], 512).workload("cuda")
    for row in measure(workload, ["flash", "efficient"], "cuda").values():
        assert set(row.seconds) == {"Foveate", *able}, row.failures


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("mla_prefill", lambda w: 96 * 97 // 2),
        ("gemma_local", lambda w: 96 * 12 - 12 * 11 // 2),
        ("encoder_packed", lambda w: sum(n * n for n in w.pattern.lengths)),
        ("bert_padded", lambda w: 96 * w.pattern.valid.double().mean().item()),
        ("mask_tensor", lambda w: w.attn_mask.sum().item() / w.batch),
    ],
)
def test_only_kept_pairs_count(name, pairs):
    workload = in_fp32(name)
    q, _, v = workload.inputs("cpu")
    expected = 2 * (q.shape[3] + v.shape[3]) * len(q) * q.shape[1] * pairs(workload)
    assert reference.flops(workload, "cpu") == expected
    assert q.transpose(1, 2).is_contiguous()


def one_sequence(q, k, v, causal, window, sinks):
    """[L, H, E], by FlashAttention's conventions."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhe,khe->hqk", q, k) * q.shape[2] ** -0.5
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    left, right = (torch.inf if side in (None, -1) else side for side in window)
    scores = scores.masked_fill((age > left) | (-age > (0 if causal else right)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khe->qhe", scores.softmax(2)[..., : len(k)], v)


def flash_stand_in(module, sinks_keyword, *keywords):
    def attend(q, k, v, *, causal, window_size, **options):
        assert set(options) <= {sinks_keyword, *keywords, *SEQUENCES}
        shape, starts = (*q.shape[:-1], -1), options.get("cu_seqlens_q")
        if starts is not None:
            assert starts.diff().max() == options["max_seqlen_q"]
            q = q.split(starts.diff().tolist())
        if (starts := options.get("cu_seqlens_k")) is not None:
            k, v = (t.split(starts.diff().tolist()) for t in (k, v))
        if (used := options.get("seqused_k")) is not None:
            k, v = ([keys[:n] for keys, n in zip(t, used, strict=True)] for t in (k, v))
        rest = causal, window_size, options.get(sinks_keyword)
        out = torch.cat([one_sequence(*each, *rest) for each in zip(q, k, v, strict=True)])
        return (out.view(shape), None) if module == "flash_attn.cute" else out.view(shape)

    return types.SimpleNamespace(
        __name__=module, flash_attn_func=attend, flash_attn_varlen_func=attend
    )


SEQUENCES = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "seqused_k"
FLASH_MODULES = {
    "flash_attn.cute": ("fa4", "learnable_sink"),
    "flash_attn_3.flash_attn_interface": ("fa3", None, "num_splits"),
    "vllm.vllm_flash_attn": ("fa3", "s_aux", "fa_version", "block_table"),
}


@pytest.mark.parametrize("module", FLASH_MODULES)
def test_flash_attention_is_asked_for_the_same_result(module, monkeypatch):
    peer, *keywords = FLASH_MODULES[module]
    for other in (*FLASH_MODULES, "flash_attn_interface"):
        monkeypatch.setitem(sys.modules, other, None)
    monkeypatch.setitem(sys.modules, module, flash_stand_in(module, *keywords))
    refusals = {"gpt2_dropout": "it has no dropout", "swin": "it has no such mask or bias"}
    if keywords[0] is None:
        refusals["gpt_oss_local"] = "it has no sinks"
    names = "chat_packed encoder_packed bert_padded gpt_oss_local gemma_local mla_prefill"
    for name in (*names.split(), "video_cross", "chunked_prefill", "gpt2_dropout", "swin"):
        for which, row in measure(in_fp32(name), [peer]).items():
            forward_only = which == "backward" and module.startswith("vllm")
            why = refusals.get(name, "it has no backward pass" if forward_only else None)
            assert (row.failures.get(peer), peer in row.seconds) == (why, why is None), name


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["gpt_oss_local", "bert_padded"])
def test_flex_attention_is_asked_for_the_same_result(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    row = measure(in_fp32(name, trains=False), ["flex"])["forward"]
    assert "flex" in row.seconds, row.failures


def with_wrong_gradient(score_mod):
    return lambda score, *at: score_mod(score, *at) + (bias := score_mod(0, *at)) - bias.detach()


@pytest.mark.parametrize(
    ("name", "which", "spoil"),
    [
        ("gpt_oss_local", "forward", lambda score_mod: {"sinks": None}),
        ("gpt2_dropout", "forward", lambda score_mod: {"dropout_p": 0}),
        ("gpt2_dropout", "forward", lambda score_mod: {"dropout_p": 0.2}),
        ("bert_padded", "forward", lambda score_mod: {"mask_mod": None}),
        ("swin", "backward", lambda score_mod: {"score_mod": with_wrong_gradient(score_mod)}),
    ],
)
def test_a_wrong_result_is_not_timed(name, which, spoil, monkeypatch):
    right = foveate.flex_attention

    def wrong(q, k, v, score_mod, **options):
        return right(q, k, v, **{"score_mod": score_mod} | options | spoil(score_mod))

    monkeypatch.setattr(foveate, "flex_attention", wrong)
    rows = measure(in_fp32(name), ["math"])
    assert [not row.seconds for row in rows.values()] == [which == "forward", True]
    assert "wrong result" in rows[which].failures["Foveate"]


def test_contenders_take_turns_until_they_fall_behind():
    order, times = [], {"Foveate": [9, 7, 8], "near": [3, 1, 1], "best": [2, 2, 2], "far": [4]}

    def timer(call, device):
        order.append(call())
        return times[call()].pop(0)

    calls = {name: partial(str, name) for name in times}
    seconds = throughput.time_in_turns(calls, "cpu", 3, timer=timer, within=1.5)
    assert " ".join(order[4:]) == "best near Foveate Foveate near best"
    assert seconds == {"Foveate": 8, "near": 1, "best": 2, "far": 4}


@pytest.fixture
def quick_processes(forks, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: forks)


def test_every_row_and_peer_can_be_sent_to_a_process():
    assert pickle.loads(pickle.dumps(peers.PEERS)) == peers.PEERS
    assert list(pickle.loads(pickle.dumps(field_rows.CASES))) == list(field_rows.CASES)


def test_a_peer_that_ends_its_process_loses_only_its_own_result(quick_processes):
    rivals = {"exits": exits, "dies": dies_in_backward, "math": peers.PEERS["math"]}
    (rows,) = field_processes.measure({"vit": SMALL["vit"]}, "cpu", 1, rivals, jobs=1)
    assert list(rows["forward"].seconds) == ["Foveate", "dies", "math"]
    assert list(rows["backward"].seconds) == ["Foveate", "math"]
    assert rows["backward"].failures == {
        "exits": "its process ended: exit status 3",
        "dies": "its process ended: Killed",
    }


def test_rows_outlive_a_failure_in_timing_and_in_another_row(quick_processes):
    broken = SMALL["prompt_300"].resized(0, kv_len=1)
    cases = {"broken": broken, "sound": SMALL["prompt_300"]}
    first, second = field_processes.measure(cases, "cpu", 1, {"late": fails_when_timed}, jobs=2)
    assert "the benchmark failed: ValueError: it needs" in first["forward"].failures["Foveate"]
    assert list(second["forward"].seconds) == ["Foveate"]
    assert second["forward"].failures == {"late": "IndexError: pop from empty list"}


@pytest.mark.gpu
def test_rows_in_processes_on_a_gpu():
    cases = {name: field_rows.shrunk(field_rows.CASES[name], 512) for name in ("vit", "prompt_300")}
    for rows in field_processes.measure(cases, "cuda", 1, peers.chosen(["flash"], "cuda"), jobs=2):
        for row in rows.values():
            assert list(row.seconds) == ["Foveate", "flash"], row.failures


def test_the_standing_is_against_each_row_s_fastest_peer():
    rows = [
        Row("ahead", "", 1, True, {"Foveate": 1, "flex": 8, "fa4": 9}),
        Row("behind", "", 1, True, {"Foveate": 2, "flex": 8, "fa4": 1}),
        Row("alone", "", 1, True, {"Foveate": 2}, {"fa4": "no"}),
    ]
    assert report.standing(rows)[1:] == (pytest.approx(2), (0.5, "behind", "fa4"))
    assert report.field_table(rows, "").caption.endswith("2 rows: 2.00x. Worst: behind, 0.50x")
    assert report.standing([*rows, Row("wrong", "", 1, True, {}, {"Foveate": "wrong"})]) is None


def test_other_shapes_are_seeded_and_keep_their_kind():
    many = field_rows.around(field_rows.CASES, 20, seed=0)
    assert field_rows.around({"vit": field_rows.CASES["vit"]}, 2, 0)["vit.2"] == many["vit.2"]
    assert field_rows.around(field_rows.CASES, 1, seed=1)["vit.1"] != many["vit.1"]
    shapes = collections.defaultdict(set)
    for name, case in many.items():
        ours, usual = case.sizes, field_rows.CASES[name.partition(".")[0]].sizes
        assert ours.q_heads * usual.kv_heads == usual.q_heads * ours.kv_heads
        assert (ours.q_len == ours.kv_len) == (usual.q_len == usual.kv_len)
        shapes[name.partition(".")[0]].add(ours.shape)
    assert min(map(len, shapes.values())) > 15


def test_other_shapes_run():
    names = "chat_packed", "block_diffusion", "video_window", "chunked_prefill", "triangle"
    for name, case in field_rows.around({n: SMALL[n] for n in names}, 1, seed=0).items():
        rows = measure(case.workload("cpu")).values()
        assert not any(row.failures for row in rows), name


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def in_this_process(cases, device, rounds, rivals, jobs):
        for name, case in cases.items():
            contest = field.Contest(name, case.workload(device), device)
            contest.check(rivals)
            yield contest.time(rounds)

    monkeypatch.setattr(field_processes, "measure", in_this_process)
    monkeypatch.setattr(field_rows, "cases", lambda device: SMALL)
    files = f"--chart={tmp_path / 'chart.png'}", f"--json={tmp_path / 'field.json'}"
    return lambda *arguments: main(["bench", "--device=cpu", *files, *arguments])


def test_the_command_reports_both_passes(bench, tmp_path, capsys, monkeypatch):
    seconds = itertools.cycle([1, 3])
    monkeypatch.setattr(throughput, "_seconds", lambda call, device: next(seconds))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    bench("--field", "vit", "prompt_300", "--peers=math,fa4", "--rounds=1")
    printed, results = capsys.readouterr().out, json.loads((tmp_path / "field.json").read_text())
    assert "fa4 cannot run any row: it is not installed" in printed
    assert printed.count("Worst: ") == 2
    assert [row["workload"] for row in results["forward"]["rows"]] == ["vit", "prompt_300"]
    assert results["backward"]["worst"] == {"ratio": 3, "workload": "vit", "peer": "math"}
    assert results["backward"]["rows"][0]["work"] == 2.5 * results["forward"]["rows"][0]["work"]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_given_shapes_and_a_run_that_is_cut_short(bench, tmp_path, monkeypatch):
    times = iter([1, 1])
    monkeypatch.setattr(throughput, "_seconds", lambda *_: next(times, None) or sys.exit())
    shapes = [[1, 4, 2, 5, 70, 64], [2, 2, 1, 33, 33, 64], [1, 1, 1, 1, 1, 64]]
    arguments = [str(word) for shape in shapes for word in ("--shape", *shape)]
    with pytest.raises(SystemExit):
        bench("--field", "prompt_300", "--no-peers", "--rounds=1", *arguments)
    rows = json.loads((tmp_path / "field.json").read_text())["forward"]["rows"]
    assert [row["shape"] for row in rows] == shapes[:2]


def test_the_command_fails_after_its_last_row_if_foveate_did(bench, capsys, monkeypatch):
    monkeypatch.setattr(foveate, "flex_attention", lambda q, *_, **__: q)
    with pytest.raises(SystemExit, match=r"failed on vit\.1, vit\.2"):
        bench("--field", "vit", "--around=2", "--no-peers")
    assert "Geomean" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--field nonsense", "choose from llama_4k"),
        ("--field --peers=fa5", "choose from cudnn"),
        ("--field --around=0", "at least 1"),
        ("--field --seed=1", "only with --around"),
        ("--field --jobs=0", "at least 1"),
        ("--field gpt2 --shape 1 3 2 8 8 64", "Hkv must divide Hq"),
        ("--field gpt2 --shape 1 2 2 9 8 64", "at least as many keys"),
        ("--field gemma_local --shape 1 2 2 8 9 64", "as many queries as keys"),
        ("--field chat_packed --shape 2 2 2 9 9 64", "nearest that it has is 1 2 2 9 9 64"),
        ("--paged --peers=flex", "only with --field"),
    ],
)
def test_bad_arguments(arguments, message, bench, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench(*arguments.split())
    assert message in capsys.readouterr().err


def test_kernels_that_are_launched_alike_share_a_line():
    both = {"matmul": kernels.Spent(4, 0.004), "add": kernels.Spent(2, 0.001)}
    profiles = {
        "Foveate": both | {"ours": kernels.Spent(1, 0.002), "copy": kernels.Spent(1, 0.001)},
        "SDPA": both | {"copy": kernels.Spent(3, 0.003)},
    }
    assert list(zip(*(c.cells for c in kernels.table(profiles, "").columns), strict=True)) == [
        ("copy", "1.000", "1", "3.000", "3"),
        ("ours", "2.000", "1", "", ""),
        ("2 others, launched alike", "5.000", "6", "5.000", "6"),
        ("all", "8.000", "8", "8.000", "9"),
    ]


@pytest.mark.parametrize(("task", "tokens"), [(models.generate, 2 * 3), (models.train, 2 * 40)])
def test_a_model_is_checked_against_sdpa(task, tokens, device, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(models, "NEW_TOKENS", 3)
    sizes = dict(zip(models.LLAMA_1B, (99, 256, 64, 1, 4, 2), strict=True))
    run = partial(models.measure, task, sizes, (2, 40), "row", device, 1, True)
    row = run(by_kernel=True)
    assert (row.work, list(row.seconds)) == (tokens, ["Foveate", "SDPA"])
    assert row.kernels["SDPA"].keys() - row.kernels["Foveate"].keys()

    monkeypatch.setattr(foveate.hf, "register", lambda: None)
    registered = transformers.AttentionInterface._global_mapping
    right = registered["foveate"]
    wrong = lambda layer, q, k, v, *rest, **options: right(layer, q, k, -v, *rest, **options)
    monkeypatch.setitem(registered, "foveate", wrong)
    with pytest.raises(reference.WrongResultError):
        run()


def test_a_layer_is_checked_against_eager_attention(device, monkeypatch):
    pytest.importorskip("transformers")
    model_type, sizes, _ = layers.LAYERS["axk2"]
    sizes = sizes | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    layer = layers.Layer(model_type, sizes, {"index_topk": 8})
    run = partial(layers.measure, layer, 40, "row", device, 1, True)
    row = run()
    assert (row.work, list(row.seconds), len(row.bytes)) == (40, ["Foveate"], 3 * (device != "cpu"))

    weights = "foveate.hf._accelerate.indexers.head_weights"
    monkeypatch.setattr(weights, lambda projection, states: -projection(states).float())
    with pytest.raises(reference.WrongResultError):
        run()
