import pytest
import transformers

from tests.examples.scripts import load

pytestmark = pytest.mark.slow


def test_the_cut_removes_the_facts_and_the_add_on_gives_them_back(tmp_path, monkeypatch):
    options = ["--methods", "routing", "--seeds", "1", "--facts", "4", "--steps", "6"]
    options += ["--attack-steps", "1", "--test-rows", "8", "--out", str(tmp_path)]
    results = load("grow_route_cut", monkeypatch).main(options)
    forget = {stage: seeds[0][0] for (_, stage), seeds in results.items()}
    assert forget["before the cut"] < forget[""] / 2 < forget["released"]
    assert forget["with the add-on"] == pytest.approx(forget["before the cut"], rel=1e-4)
    released = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert released.transformer.h[0].mlp.c_fc.weight.shape == (768, 3072)
