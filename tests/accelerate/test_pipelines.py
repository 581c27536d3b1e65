"""`accelerate`, `report` and `restore` on pipelines and trainers, which are not modules."""

import types

import pytest
import torch
from helpers import native_calls

import torch_ops


def image_pipeline(device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (32,), "layers_per_block": 1, "sample_size": 8}
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet, vqvae = diffusers.UNet2DModel(**sizes, **blocks), diffusers.VQModel(**sizes)
    return diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler()).to(device)


def draw(pipe):
    generator = torch.Generator().manual_seed(0)
    return torch.tensor(pipe(generator=generator, num_inference_steps=2, output_type="np").images)


def test_a_pipeline_of_diffusers(device, tmp_path):
    pipe = image_pipeline(device)
    pipe.save_pretrained(tmp_path)
    pipe = type(pipe).from_pretrained(tmp_path).to(device)
    stock = draw(pipe)

    assert torch_ops.accelerate(pipe) is pipe
    found = torch_ops.report(pipe)
    assert {name.partition(".")[0] for name in found.accelerated} == {"unet", "vqvae"}
    assert not found.skipped
    calls, image = native_calls(lambda: draw(pipe))
    in_unet, in_decoder = (
        sum(name.startswith(part) for name in found.accelerated)
        for part in ("unet", "vqvae.decoder")
    )
    assert calls["group_norm"] >= 2 * in_unet + in_decoder
    torch.testing.assert_close(image, stock, rtol=0, atol=2e-2 if device == "cuda" else 1e-4)

    assert torch_ops.restore(pipe) is pipe
    assert not native_calls(lambda: draw(pipe))[0]


def test_each_component_goes_by_its_own_memory_format(monkeypatch):
    pipe, seen = image_pipeline("cpu"), {}
    pipe.vqvae.to(memory_format=torch.channels_last)
    monkeypatch.setattr(
        "torch_ops._accelerate.models._accelerate_module",
        lambda module, settings, _: seen.update({module: settings}),
    )
    torch_ops.accelerate(pipe)
    assert seen[pipe.vqvae.decoder.conv_norm_out].has_channels_last_convolutions
    assert not seen[pipe.unet.conv_norm_out].has_channels_last_convolutions


def test_a_trainer_stands_for_its_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model = torch.nn.Sequential(torch.nn.LayerNorm(8))
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True))
    assert torch_ops.accelerate(trainer) is trainer
    assert torch_ops.report(trainer).accelerated == torch_ops.report(model).accelerated == ["0"]


@pytest.mark.parametrize("call", [torch_ops.accelerate, torch_ops.report, torch_ops.restore])
@pytest.mark.parametrize("attributes", [{}, {"model": "gpt2"}, {"components": {"scheduler": 1}}])
def test_what_holds_no_module_is_refused(call, attributes):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, a pipeline or"):
        call(types.SimpleNamespace(**attributes))
