import pytest
import torch

import worldprobe as wp
from tests.language.reference import SENTENCES, assert_same, greedy, ids, last_states, log_probability, stacked, vector
from tests.tiny import save_tiny, tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("family", ["llama3.2", "qwen3", "gpt2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("method", ["tree", "plain"])
def test_capture_equals_the_cpu(family, dtype, tolerance, method, tmp_path):
    lm = wp.load_model(save_tiny(tmp_path / "model", family), dtype=dtype)
    assert lm.device.type == "cuda"
    stored = wp.capture(lm, SENTENCES, out=tmp_path / "out", method=method)
    assert_same(stacked(stored), last_states(tiny_model(family), SENTENCES), tolerance)


def test_a_vector_on_the_cpu_steers_generation_and_scores(tmp_path):
    lm, pushes = wp.load_model(save_tiny(tmp_path), device="cuda"), [(2, slice(None), vector())]
    with wp.steer(lm, 2, vector()):
        texts, scores = wp.generate(lm, SENTENCES, 4), wp.score(lm, SENTENCES[:1], [" left"])
    assert texts == [greedy(lm, ids(lm, text), 4, pushes) for text in SENTENCES]
    assert scores.item() == pytest.approx(log_probability(lm, SENTENCES[0], " left", pushes), abs=1e-3)
