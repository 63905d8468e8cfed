"""Batches for paged attention, with their reference."""

from functools import partial
from itertools import accumulate

import torch

import foveate
from reference import INF, assert_close, attention


class Batch:
    """Requests of (queries, keys), on shuffled pages. All that is unused holds NaN or nonsense."""

    def __init__(self, device, sizes, page=16, H=8, Hkv=2, E=64, Ev=None, dtype=torch.bfloat16):
        self.sizes, self.page = sizes, page
        most = max(-(-keys // page) for _, keys in sizes) + 1
        pages = len(sizes) * most
        self.table = torch.randperm(pages, device=device).int().view(-1, most)
        self.caches = [
            torch.full((pages, page, Hkv, size), torch.nan, device=device, dtype=dtype)
            for size in (E, Ev or E)
        ]
        for request, (_, keys) in enumerate(sizes):
            for cache in self.caches:
                cache[self.slots(request)] = torch.randn(keys, *cache.shape[2:]).to(cache)
            self.table[request, -(-keys // page) :] = 2**31 - 1 if request % 2 else -9
        self.ends = list(accumulate((queries for queries, _ in sizes), initial=0))
        self.query = torch.randn(self.ends[-1], H, E, device=device).to(dtype)
        self.starts, self.lengths = (
            torch.tensor(values, dtype=torch.int32, device=device)
            for values in (self.ends, [keys for _, keys in sizes])
        )

    def slots(self, request):
        at = torch.arange(self.sizes[request][1], device=self.table.device)
        return self.table[request, at // self.page].long(), at % self.page

    def rows(self, request):
        return slice(self.ends[request], self.ends[request + 1])

    def attend(self, packed=True, caches=None, **options):
        rest = *(caches or self.caches), self.table, self.lengths
        attend = partial(foveate.paged_attention, return_lse=True, **options)
        if packed:
            return attend(self.query, *rest, cu_seqlens_q=self.starts)
        results = attend(self.query.unflatten(0, (len(self.sizes), -1)).transpose(1, 2), *rest)
        return [t.transpose(1, 2).flatten(0, 1) for t in results]

    def expected(self, request, dtype, score_mod=None, mask_mod=None, **options):
        queries, keys = self.sizes[request]
        q = self.query[self.rows(request)]
        if keys == 0:
            out = q.new_zeros(*q.shape[:2], self.caches[1].shape[3])
            return out.to(dtype), torch.full(q.shape[:2], -INF).to(q.device, dtype)
        qkv = q, *[cache[self.slots(request)] for cache in self.caches]
        move = lambda f: (
            f and (lambda *a: f(*a[:-4], a[-4] + request, a[-3], a[-2] + keys - queries, a[-1]))
        )
        results = attention(
            *[t.transpose(0, 1)[None].to(dtype) for t in qkv],
            move(score_mod),
            move(mask_mod),
            **options,
        )
        return [t[0].transpose(0, 1) for t in results[:2]]

    def check(self, packed=True, **options):
        results, dtype = self.attend(packed, **options), self.query.dtype
        for request in (r for r, (queries, _) in enumerate(self.sizes) if queries):
            exact, plain = (self.expected(request, t, **options) for t in (torch.float64, dtype))
            for found, *references in zip(results, exact, plain, strict=True):
                assert_close(found[self.rows(request)], *references, dtype)


class QuantizedBatch(Batch):
    """Its `caches` hold the real values, for the reference. Scales are such that they are exact."""

    def __init__(self, device, sizes, *others, form="heads", **options):
        super().__init__(device, sizes, *others, **options)
        by_head = 2.0 ** -(torch.arange(self.caches[0].shape[2], device=device) % 3 + 4)
        self.scales = {
            "numbers": (-1 / 32, 1 / 16),
            "single": (by_head[0], by_head[-1:]),
            "heads": (by_head, -by_head.flip(0).repeat_interleave(2)[::2]),
        }[form]
        factors = [torch.as_tensor(scale, device=device).reshape(-1, 1) for scale in self.scales]
        self.stored = [
            (c / f).to(torch.float8_e4m3fn) for c, f in zip(self.caches, factors, strict=True)
        ]
        self.caches = [
            (stored.float() * factor).to(self.query.dtype)
            for stored, factor in zip(self.stored, factors, strict=True)
        ]

    def attend(self, packed=True, **options):
        scales = dict(zip(("key_scale", "value_scale"), self.scales, strict=True))
        return super().attend(packed, self.stored, **(scales | options))


MIXED = [(1, 700), (300, 333), (0, 50), (1, 0), (3, 16), (129, 129), (17, 2100), (1, 1)]


def explain(batch, arch, caches=None, **fields):
    """Of causal attention, for requests with as many queries each."""
    query = batch.query.unflatten(0, (len(batch.sizes), -1)).transpose(1, 2)
    mask = foveate._functions.record.record_mask(foveate.masks.causal, query.device)
    tensors = query, *(caches or batch.caches), batch.table, batch.lengths
    call = foveate._ops.paged.PagedCall(*tensors, *[None] * 5, mask, **fields)
    return foveate._core.explain_paged(foveate._binding.tensors.context_of(query), call, arch)
