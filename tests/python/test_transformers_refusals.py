"""What cannot give eager attention's result on Foveate is refused by name."""

import pytest
import torch
from transformers import AutoModel, LlavaConfig, LlavaModel

import foveate
from tiny_models import DECODER, SIZES, attend, build

BLOOM = {"vocab_size": 99, "hidden_size": 64, "n_layer": 1, "n_head": 4}
TOKENS = torch.arange(2, 10)[None]


@pytest.mark.parametrize("keyword", ["indices", "block_indices", "key_gates"])
def test_a_keyword_is_not_dropped(keyword):
    q = torch.zeros(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match=f"Identity.*`{keyword}`"):
        attend(q, q, q, None, **{keyword: q})


def test_nor_one_that_a_subclass_of_a_known_module_adds():
    class Gated(type(build("llama", DECODER).model.layers[0].self_attn)):
        def __init__(self):
            torch.nn.Module.__init__(self)

        def forward(self, q):
            return attend(q, q, q, None, module=self, temperature=2.0)

    with pytest.raises(NotImplementedError, match=r"Gated.*`temperature`"):
        Gated()(torch.zeros(1, 1, 4, 8))


def test_precision_beside_a_selection():
    q, indices = torch.zeros(1, 1, 4, 8), torch.zeros(1, 4, 1, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match=r"selects keys.*`precision`"):
        attend(q, q, q, None, indices=indices, precision="fp8")


def test_attention_weights():
    with pytest.raises(NotImplementedError, match=r"LlamaAttention.*output_attentions"):
        build("llama", DECODER)(TOKENS, output_attentions=True)


def test_a_model_with_attention_of_its_own():
    model = build("bloom", BLOOM)
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=r"BloomForCausalLM.*AttentionInterface"):
            model(TOKENS)
    with pytest.raises(NotImplementedError, match="BloomForCausalLM"):
        build("bloom", BLOOM, "eager").set_attn_implementation("foveate")


def test_a_model_with_a_table_of_attention_classes():
    with pytest.raises(NotImplementedError, match="Data2VecVisionSelfAttention"):
        build("data2vec-vision", SIZES, kind=AutoModel)


def test_a_part_with_attention_of_its_own_runs_in_a_model_that_uses_foveate():
    foveate.hf.register()
    config = LlavaConfig(
        vision_config={"model_type": "clip_vision_model"} | SIZES,
        text_config={"model_type": "bloom"} | BLOOM,
        attn_implementation="foveate",
    )
    ours, eager = LlavaModel(config).eval(), build("bloom", BLOOM, "eager", AutoModel)
    eager.load_state_dict(ours.language_model.state_dict())
    assert torch.equal(ours(TOKENS).last_hidden_state, eager(TOKENS).last_hidden_state)
