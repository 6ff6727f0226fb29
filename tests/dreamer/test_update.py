"""The update's draws, and the path that it takes on a GPU."""

import copy

import pytest
import torch

import worldprobe as wp
from worldprobe.analysis.seeds import generator_for
from worldprobe.dreamer.checkpoints import load_checkpoint
from worldprobe.dreamer.networks.agent import new_agent
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.distributions import draw_noise, latent_probabilities, sample
from worldprobe.dreamer.training.learner import Learner
from worldprobe.dreamer.training.losses import ReplayBatch, SamplingNoise

SHAPE = Architecture(actions=5, deter=32, hidden=16, classes=16, depth=2, units=16, latents=4)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def inputs(index, device):
    generator, (length, size) = generator_for(0, "test", index), (4, 2)
    flags = [torch.rand(length, size, generator=generator) < 0.2 for _ in range(3)]
    batch = ReplayBatch(
        torch.randint(256, (length, size, 64, 64, 3), generator=generator, dtype=torch.uint8),
        torch.randint(SHAPE.actions, (length, size), generator=generator),
        torch.randn(length, size, generator=generator),
        *flags,
        torch.zeros(size, SHAPE.deter),
        torch.zeros(size, SHAPE.stoch),
    )
    noise = SamplingNoise.draw(generator, SHAPE, length, size)
    return ReplayBatch(*(part.to(device) for part in batch)), SamplingNoise(*(part.to(device) for part in noise))


@pytest.mark.parametrize("classes", [4, 16])
def test_draws_follow_the_mixed_probabilities(classes):
    logits = torch.linspace(-6, 2, classes).expand(100_000, 1, classes)
    wanted = 0.99 * logits[0, 0].softmax(0) + 0.01 / classes
    drawn = sample(latent_probabilities(logits), draw_noise(generator_for(0, "test"), *logits.shape)).mean((0, 1))
    assert ((drawn - wanted).abs() < 4 * (wanted / len(logits)).sqrt()).all()


def test_the_update_reads_no_value_on_the_host():
    """A CUDA graph cannot hold such a read. Meta tensors have no values, so any would raise here."""
    learner = Learner(new_agent(SHAPE, 0).to("meta"), dtype=torch.bfloat16)
    state = learner.tensors()
    outcome = learner.update_eagerly(*inputs(0, "meta"))
    assert outcome.deter.shape == (4, 2, SHAPE.deter)
    # Nor would its replays see a tensor that had been replaced.
    assert all(tensor is state[name] for name, tensor in learner.tensors().items())


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_captured_graph_updates_as_eager_code_does(dtype):
    agent = new_agent(SHAPE, 0).cuda()
    graphed, eager = (Learner(copy.deepcopy(agent), 1e-3, 2, dtype=dtype) for _ in range(2))
    for index in range(8):
        eager.restore(graphed.tensors())
        before = graphed.agent.dec.imgout.kernel.clone()
        ours, theirs = graphed.update(*inputs(index, "cuda")), eager.update_eagerly(*inputs(index, "cuda"))
        torch.testing.assert_close(ours.figures, theirs.figures, rtol=1e-2, atol=1e-3)
        moved, wanted = (learner.agent.dec.imgout.kernel - before for learner in (graphed, eager))
        assert (moved - wanted).norm() <= 0.05 * wanted.norm()
    assert graphed.optimiser.count == 8


@needs_cuda
def test_cuda_losses_agree_with_the_cpu():
    cpu, cuda = (Learner(new_agent(SHAPE, 0).to(device)).update(*inputs(0, device)) for device in ("cpu", "cuda"))
    torch.testing.assert_close(cuda.figures.cpu(), cpu.figures, rtol=0.1, atol=0.05)


@needs_cuda
def test_a_run_on_cuda_resumes_and_is_evaluated(tmp_path):
    for steps in (200, 400):
        wp.train_dreamer(out=tmp_path, preset="smoke", environment="recall", device="cuda", steps=steps)
    assert load_checkpoint(tmp_path).updates == 23
    assert wp.evaluate_dreamer(tmp_path, episodes=4, device="cuda").value.notna().all()
