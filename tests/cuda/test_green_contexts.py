"""A green context holds some of a card's multiprocessors."""

import contextlib

import pytest
import torch

import foveate
from foveate import masks
from reference import make_qkv
from sparse_reference import make_sparse

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.fixture(scope="module")
def green():
    return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)


@pytest.fixture(params=["stream", "current"])
def within(green, request):
    """While a green context is current, the default stream is its own."""

    @contextlib.contextmanager
    def current():
        green.set_context()
        try:
            yield
        finally:
            green.pop_context()

    return current() if request.param == "current" else torch.cuda.stream(green.Stream())


def test_the_grid_is_sized_by_the_streams_context(within):
    q, k, v = make_qkv("cuda", B=1, H=1, L=1, S=2**17)
    whole = foveate.explain(q, k, v).splits
    with within:
        assert 1 < foveate.explain(q, k, v).splits < whole
    assert foveate.explain(q, k, v).splits == whole


def test_results_are_those_of_the_whole_card(within):
    qkv, sparse = make_qkv("cuda", H=8, L=2000, S=2000), make_sparse("cuda")

    def results():
        inputs = [t.detach().requires_grad_() for t in qkv]
        out = foveate.flex_attention(*inputs, mask_mod=masks.causal)
        found = out, *torch.autograd.grad(out, inputs, qkv[0]), foveate.sparse_mla(*sparse)[0]
        torch.cuda.current_stream().synchronize()
        return found

    expected = results()
    with within:
        found = results()
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=2e-2)
