"""One of vLLM's attention layers, driven as its model runner would, and a plain reference."""

import copy

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import EncoderOnlyAttentionSpec

HEADS, KEY_HEADS, SIZE, SCALE = 4, 2, 64, 0.2
PAGE, WIDTH, REQUESTS, TOKENS = 16, 12, 6, 160
NAME = "model.layers.0.attn"


class ServedLayer:
    def __init__(self, config, device, kind=Attention, extras=None, cache_dtype="auto", **options):
        self.dtype = torch.bfloat16
        self.config = config = copy.deepcopy(config)
        config.device_config.device = self.device = torch.device(device)
        config.additional_config = {"foveate": extras or {}}
        config.cache_config.cache_dtype = cache_dtype
        with set_current_vllm_config(config), set_default_torch_dtype(self.dtype), self.device:
            self.layer = kind(
                HEADS, SIZE, SCALE, num_kv_heads=KEY_HEADS, cache_config=config.cache_config,
                prefix=NAME, **options,
            )  # fmt: skip
            backend, spec = self.layer.get_attn_backend(), self.layer.get_kv_cache_spec(config)
            if spec is None:
                spec = EncoderOnlyAttentionSpec(
                    block_size=PAGE, num_kv_heads=KEY_HEADS, head_size=SIZE, dtype=self.dtype
                )
            self.builder = backend.get_builder_cls()(spec, [NAME], config, self.device)
            self._allocate(backend, spec)
        # As in vLLM, every step uses the same memory.
        self.starts, self.lengths = self._ints(REQUESTS + 1), self._ints(REQUESTS)
        self.table = (torch.randperm(REQUESTS * WIDTH) + 1).view(REQUESTS, WIDTH).to(self.starts)
        self.slots = self._ints(TOKENS).long()
        self.rows = torch.zeros(TOKENS, HEADS + 2 * KEY_HEADS, SIZE).to(self.device, self.dtype)
        self.history = [self.rows[:0].cpu()] * REQUESTS

    def _ints(self, count):
        return torch.zeros(count, dtype=torch.int32, device=self.device)

    def _allocate(self, backend, spec):
        pages, order = REQUESTS * WIDTH + 1, backend.get_kv_cache_stride_order()
        shape = backend.get_kv_cache_shape(pages, PAGE, KEY_HEADS, SIZE)
        nans = torch.full((pages * spec.page_size_bytes,), 255, dtype=torch.uint8)
        stored = nans.view(spec.dtype).view([shape[axis] for axis in order])
        self.layer.kv_cache = stored.permute([order.index(axis) for axis in range(5)])

    def schedule(self, counts, padding=0, causal=True):
        """Gives each request so many new tokens. Returns what the runner gives to a builder."""
        self.counts = counts
        self.rows.normal_()
        self.slots.fill_(-1)
        starts = torch.tensor([0, *counts]).cumsum(0).int()
        for request, count in enumerate(counts):
            new, past = slice(starts[request], starts[request + 1]), len(self.history[request])
            places = torch.arange(past, past + count, device=self.device)
            self.slots[new] = self.table[request, places // PAGE] * PAGE + places % PAGE
            self.history[request] = torch.cat([self.history[request], self.rows[new].cpu()])
        lengths = torch.tensor([len(self.history[i]) * (n > 0) for i, n in enumerate(counts)]).int()
        requests, tokens = len(counts), sum(counts) + padding
        self.starts[: requests + 1], self.lengths[:requests] = starts, lengths
        return CommonAttentionMetadata(
            query_start_loc=self.starts[: requests + 1], query_start_loc_cpu=starts,
            seq_lens=self.lengths[:requests], seq_lens_cpu_upper_bound=lengths,
            num_reqs=requests, num_actual_tokens=tokens, max_query_len=max(counts),
            max_seq_len=int(lengths.max()), block_table_tensor=self.table[:requests],
            slot_mapping=self.slots[:tokens], causal=causal,
        )  # fmt: skip

    def run(self, metadata, tokens=None, after=()):
        """The query, key and value are slices of one projection. The layers `after` which it runs
        get the same, and the same batch."""
        rows = self.rows[: tokens or metadata.num_actual_tokens].flatten(1)
        parts = rows.split([HEADS * SIZE, KEY_HEADS * SIZE, KEY_HEADS * SIZE], 1)
        slots = {NAME: metadata.slot_mapping}
        with set_forward_context({NAME: metadata}, self.config, slot_mapping=slots):
            for earlier in after:
                rows = [part.unflatten(1, (-1, SIZE)) for part in parts]
                out = torch.empty_like(rows[0])
                earlier.layer.impl.forward(self.layer, *rows, self.layer.kv_cache, metadata, out)
            return self.layer(*parts).view(-1, HEADS, SIZE)

    def step(self, counts, **options):
        return self.run(self.builder.build(0, self.schedule(counts, **options)))

    def expected(self, keep, score=None, sinks=None, stored=None):
        """`keep` and `score` are a mask and a score function. `stored` rounds as the cache does."""
        outs = []
        for b, count in enumerate(self.counts):
            if count == 0:
                continue
            query, key, value = self.history[b].double().split([HEADS, KEY_HEADS, KEY_HEADS], 1)
            key, value = (key, value) if stored is None else stored(key, value)
            key, value = (rows.repeat_interleave(HEADS // KEY_HEADS, 1) for rows in (key, value))
            h, kv = torch.arange(HEADS)[:, None, None], torch.arange(len(key))
            q = kv[-count:, None]
            scores = torch.einsum("qhe,khe->hqk", query[-count:], key) * SCALE
            scores = scores if score is None else score(scores, b, h, q, kv)
            scores = scores.masked_fill(~keep(b, h, q, kv), -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            total = total if sinks is None else total.logaddexp(sinks.double().cpu()[h])
            outs.append(torch.einsum("hqk,khe->qhe", (scores - total).exp(), value))
        return torch.cat(outs)

    def check(self, out, *functions, **options):
        expected = self.expected(*functions, **options)
        error = (out[: len(expected)].double().cpu() - expected).abs().max()
        assert error <= 2**-7 * expected.abs().max()
