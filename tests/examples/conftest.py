import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_on_tiny_model(tmp_path, monkeypatch, capsys):
    """Runs an example on a model that it makes, and returns the words of each printed line."""
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(["Café attention is a loop over tiles."], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer).save_pretrained(
        tmp_path
    )
    config = transformers.LlamaConfig(
        vocab_size=400,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", f"--model={tmp_path}", *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return run
