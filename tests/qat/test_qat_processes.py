"""QAT and its export in two real processes, which run this file."""

import copy
import dataclasses
import datetime
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist


@pytest.mark.parametrize("way", ["ddp_and_fsdp2", "fsdp1", "distributed_config", "deepspeed"])
def test_two_processes_train_and_export(tmp_path, way):
    from helpers import ROOT

    import torch_ops

    for name in ("transformers", "peft", "compressed_tensors", "gguf", "trl"):
        pytest.importorskip(name)
    if way == "deepspeed" and not importlib.util.find_spec(way):
        pytest.skip("deepspeed is not installed")
    paths = f"{torch_ops.__path__[0]}/..:{ROOT / 'tests'}:{ROOT / 'tests/support'}"
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": "2"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    workers = []
    for rank, log in enumerate(logs):
        own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        with log.open("w") as file:
            command = [sys.executable, __file__, way, tmp_path]
            workers.append(subprocess.Popen(command, env=own, stdout=file, stderr=file))
    try:
        codes = [worker.wait(400) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs)


def importances(model):
    from torch_ops.qat import layers

    named = layers.prepared_by_name(model)
    return {name: copies[-1][0].importances() for name, copies in named.items()}


def calibrate_both(model, alone, shares_batches=False, pads=True):
    """The processes must find what one finds in all the batches, which then takes their values."""
    from qat_helpers import tokens

    from torch_ops import qat
    from torch_ops.qat import layers

    mask = torch.arange(9) < torch.tensor([[9], [5]]) if pads else None
    batches = [{"input_ids": tokens(seed=seed), "attention_mask": mask} for seed in (2, 3)]
    own = batches if shares_batches else [batches[dist.get_rank()]]
    found, everyones = importances(qat.calibrate(model, own)), [None, None]
    with mock.patch.object(dist, "is_initialized", lambda: False):
        expected = importances(qat.calibrate(alone, batches))
    assert any(expected.values())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    dist.all_gather_object(everyones, found)
    torch.testing.assert_close(*everyones, rtol=0, atol=0)
    for name, copies in layers.prepared_by_name(alone).items():
        for weight, importance in found[name].items():
            copies[-1][0].set_importance(weight, importance)


def check_calibration(folder):
    from qat_helpers import assert_equal, build, logits, tokens
    from torch.distributed.checkpoint import state_dict

    from torch_ops import qat

    def fresh():
        torch.manual_seed(0)
        return qat.prepare(build("mixture", num_hidden_layers=1), "w4a16")

    ddp = torch.nn.parallel.DistributedDataParallel(fresh())
    with pytest.raises(RuntimeError, match="cannot run batch 0"):
        qat.calibrate(ddp, [tokens() + 1000 * dist.get_rank()])
    assert not any(importances(ddp).values())
    assert all(importances(qat.calibrate(ddp, [tokens()] * dist.get_rank())).values())
    model, alone, resumed = sharded(fresh()), fresh(), sharded(fresh())
    calibrate_both(model, alone)
    state_dict.set_model_state_dict(resumed, state_dict.get_model_state_dict(model))
    assert_equal(logits(resumed), logits(alone))
    qat.export(resumed, folder)
    return folder, logits(alone)


def check_generate(model):
    from qat_helpers import assert_equal, generate, without_copies

    expected = without_copies(model)
    assert_equal(generate(model, logits_processor=[lambda ids, scores: scores]), expected)
    assert_equal(generate(model), expected)


def check(folder, kind, recipe, wrap, lora=None, dtype=torch.bfloat16):
    from qat_helpers import build, gradients, logits, with_lora

    from torch_ops import qat

    torch.manual_seed(0)
    model = qat.prepare(build(kind, dtype), recipe)
    model = model if lora is None else with_lora(model, **lora)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    alone = copy.deepcopy(model)
    for parameter in alone.parameters():
        parameter.data = parameter.data.bfloat16()
    expected = gradients(alone)
    wrapped = wrap(model)
    for name, grad in zip(expected, gradients(wrapped).values(), strict=True):
        assert (whole(grad) - expected[name]).norm() <= 0.05 * expected[name].norm(), name
    torch.optim.SGD(wrapped.parameters(), 0.1).step()
    trained = logits(wrapped)
    check_generate(model)
    qat.export(wrapped, folder)
    assert torch.equal(logits(qat.bake(wrapped)), trained), (kind, recipe)
    return folder, trained


def sharded(model, each_linear=False, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    settings = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(**options)}
    for name, module in reversed([*model.named_modules()]):
        if type(module).__name__.endswith("DecoderLayer") or (
            each_linear and name.endswith("_proj")
        ):
            fully_shard(module, **settings)
    return fully_shard(model, **settings)


def check_running_maxima(folder):
    """Each process has seen batches of its own, and the export covers them all."""
    from qat_helpers import build, loss_of
    from safetensors.torch import load_file

    from torch_ops import qat

    torch.manual_seed(0)
    model = sharded(qat.prepare(build(), "nvfp4"))
    loss_of(model.train()).backward()
    layer = model.model.layers[0].mlp.down_proj
    before = layer.input_amax.clone()
    layer.input_amax.mul_(4 if dist.get_rank() else 1)
    with pytest.warns(UserWarning) if dist.get_rank() == 0 else torch.no_grad():
        qat.export(model, folder)
    stored = load_file(folder / "model.safetensors")
    assert stored["model.layers.0.mlp.down_proj.input_global_scale"] == 2688 / before / 4


def check_refusals(model, folder):
    """What the first process alone can see must stop the others too."""
    from torch_ops import qat

    if dist.get_rank() == 0:
        folder.mkdir()
        (folder / "config.json").write_text("{}")
    with pytest.raises((ValueError, RuntimeError), match="holds a model that this function"):
        qat.export(model, folder)


def check_gguf(folder):
    """The file is there for every process once the call returns, and a refusal reaches them all."""
    from gguf_helpers import assert_holds, build, convert

    from torch_ops import qat

    torch.manual_seed(0)
    like = convert(model := build("qwen3_moe"), folder / f"like-{dist.get_rank()}.gguf")
    expected = qat.bake(copy.deepcopy(qat.prepare(model, "w4a16")))
    qat.export_gguf(sharded(model), folder / "new.gguf", like=like)
    assert_holds(folder / "new.gguf", expected)
    with pytest.raises((ValueError, RuntimeError), match="is the same file as like"):
        qat.export_gguf(model, like, like=like)


def check_fused_loss(kind, wrap):
    from qat_helpers import build, gradients, tokens
    from trl.trainer.utils import add_fused_lm_head

    from torch_ops import qat

    torch.manual_seed(0)
    model = qat.prepare(build(kind), {"lm_head": "nvfp4a16", "*": "w4a16"}).train()
    expected = gradients(copy.deepcopy(model))
    add_fused_lm_head(model)
    wrapped = wrap(model)
    for _ in range(4):
        wrapped.zero_grad()
        wrapped(tokens(), labels=tokens(), fused_lm_head=True).loss.backward()
    torch.testing.assert_close({n: whole(p.grad) for n, p in model.named_parameters()}, expected)


def with_sharded_head(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.lm_head, mesh=init_device_mesh("cpu", (2,)))
    return sharded(model)


def ddp_and_fsdp2(folder):
    from qat_helpers import build

    from torch_ops import qat

    check_running_maxima(folder / "maxima")
    check_gguf(folder)
    yield check_calibration(folder / "calibrated")
    check_fused_loss("tied", torch.nn.parallel.DistributedDataParallel)
    check_fused_loss("tied", sharded)
    check_fused_loss("dense", with_sharded_head)
    check_refusals(sharded(qat.prepare(build(), "w4a16")), folder / "taken")
    yield check(folder / "ddp", "tied", "nvfp4a16", torch.nn.parallel.DistributedDataParallel)
    yield check(folder / "experts", "mixture", "w4a16", sharded)
    yield check(folder / "lora", "tied", "nvfp4a16", sharded, lora={"use_dora": True})
    yield check(folder / "each", "dense", "nvfp4a16", lambda m: sharded(m, each_linear=True))
    mixed = lambda model: sharded(model, param_dtype=torch.bfloat16)  # noqa: E731
    yield check(folder / "mixed", "dense", "w4a16", mixed, dtype=torch.float32)


def twins(kind, recipe, lora=False):
    """Returns a prepared model, and the logits that one step of SGD in one process leads to."""
    from qat_helpers import build, gpt2_or_falcon, logits, loss_of, with_lora

    from torch_ops import qat

    torch.manual_seed(0)
    model = gpt2_or_falcon(kind) if kind == "gpt2" else build(kind)
    if lora:  # One adapter is plain LoRA, and the other is DoRA with dropout.
        model = with_lora(model)
        dora = {"target_modules": ["k_proj", "down_proj"], "use_dora": True, "lora_dropout": 0.2}
        model.add_adapter("dora", dataclasses.replace(model.peft_config["default"], **dora))
        model.base_model.set_adapter(["default", "dora"])
    alone = qat.prepare(copy.deepcopy(model), recipe)
    before = logits(alone)
    torch.manual_seed(1)
    loss_of(alone.train()).backward()
    torch.optim.SGD(alone.parameters(), 0.1).step()
    after = logits(alone)

    def assert_took_that_step(trained):
        assert (trained - after).norm() < 0.05 * (before - after).norm(), (kind, recipe, lora)

    torch.manual_seed(1)  # The caller's step draws the same dropout.
    return model, assert_took_that_step


def fsdp1(folder):
    from peft.utils.other import fsdp_auto_wrap_policy
    from qat_helpers import logits, loss_of, tokens
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    from torch_ops import qat

    cases = {
        "flat": ("tied", "nvfp4a16", {}),
        "original": ("mixture", "w4a16", {"use_orig_params": True}),
        "mixed": ("dense", "w4a16", {"mixed_precision": MixedPrecision(torch.bfloat16)}),
        "lora": ("dense", "nvfp4a16", {}),
    }
    for name, (kind, recipe, options) in cases.items():
        model, assert_took_that_step = twins(kind, recipe, name == "lora")
        layers = {type(m) for m in model.modules() if type(m).__name__.endswith("DecoderLayer")}
        policy = fsdp_auto_wrap_policy(model) if name == "lora" else ModuleWrapPolicy(layers)
        options |= {"auto_wrap_policy": policy, "device_id": torch.device("cpu")}
        wrapped = FullyShardedDataParallel(qat.prepare(model, recipe), **options)
        loss_of(wrapped.train()).backward()
        torch.optim.SGD(wrapped.parameters(), 0.1).step()
        trained = logits(wrapped)
        qat.export(wrapped, folder / name)
        yield folder / name, trained
        if name != "mixed":
            with wrapped.summon_full_params(wrapped, recurse=False):  # as TRL does
                check_generate(wrapped.module)
            assert_took_that_step(trained)
            with wrapped.summon_full_params(wrapped):
                qat.export(wrapped.module, folder / f"{name}-summoned")
            yield folder / f"{name}-summoned", trained
        with pytest.raises(ValueError, match="pass the FSDP module around it, or the Trainer"):
            qat.export(wrapped.module, folder / "never")
        assert torch.equal(logits(wrapped), trained)
        calibrated = logits(qat.calibrate(wrapped, [tokens(seed=dist.get_rank())]))
        assert not torch.equal(calibrated, trained)
        wrapped.load_state_dict(wrapped.state_dict())
        qat.export(wrapped, folder / f"{name}-calibrated")
        yield folder / f"{name}-calibrated", calibrated
        if name != "lora":
            assert torch.equal(logits(qat.bake(wrapped)), calibrated), name


def distributed_config(folder):
    from qat_helpers import logits, loss_of, tokens
    from transformers.distributed import DistributedConfig

    from torch_ops import qat

    for kind, recipe, way in (
        ("dense", "nvfp4a16", "fsdp_size"),
        ("mixture", "w4a16", "fsdp_size"),
        ("dense", "nvfp4a16", "pp_size"),
        ("tied", "w4a16", "pp_size"),
    ):
        stock, assert_took_that_step = twins(kind, recipe)
        stock.save_pretrained(source := folder / f"{kind}-{way}-source")
        dist.barrier()
        config = DistributedConfig(**{way: 2})
        model = qat.prepare(type(stock).from_pretrained(source, distributed_config=config), recipe)
        if way == "fsdp_size":
            loss_of(model.train()).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            assert_took_that_step(logits(model))
        else:  # transformers' pipeline has no backward pass
            qat.calibrate(model, [tokens()]), qat.calibrate(qat.prepare(stock, recipe), [tokens()])
            assert torch.equal(logits(model), logits(stock))
        trained = logits(model)
        qat.export(model, folder / f"{kind}-{way}")
        yield folder / f"{kind}-{way}", trained
    yield from tensor_parallel(folder)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_trains_alike(found, expected):
    """Compares outputs and gradients with those of one process."""
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert (whole(tensor) - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


def check_torchs_styles(recipe, order):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    from torch_ops import qat

    def results(model):
        found = {"trained": model.train()(x)}
        found["trained"].square().sum().backward()
        found["evaluated"] = model.eval()(x)
        return found | {name: p.grad for name, p in model.named_parameters()}

    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 96), torch.nn.Tanh(), torch.nn.Linear(96, 7)
    model, x = torch.nn.Sequential(*layers), torch.randn(5, 32)
    alone = qat.prepare(copy.deepcopy(model), recipe)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = qat.prepare(model, recipe) if order == "prepare first" else model
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    model = model if order == "prepare first" else qat.prepare(model, recipe)
    qat.calibrate(model, [x]), qat.calibrate(alone, [x])
    assert_trains_alike(results(model), results(alone))
    assert_trains_alike(model.state_dict(), alone.state_dict())


def check_transformers_plan(folder, kind, recipe, sizes, lora=False, **options):
    from qat_helpers import build, gradients, logits, tokens, with_lora
    from transformers.distributed import DistributedConfig

    import torch_ops
    from torch_ops import qat

    torch.manual_seed(0)
    (alone := build(kind, num_hidden_layers=1, **options)).save_pretrained(folder / "source")
    dist.barrier()
    config = DistributedConfig(**sizes)
    model = type(alone).from_pretrained(folder / "source", distributed_config=config)
    model, alone = qat.prepare(model, recipe), qat.prepare(alone, recipe)
    # Transformers cannot run a mask under the plan for one head.
    calibrate_both(model, alone, "tp_size" in sizes, pads="tp_plan" not in sizes)
    if lora:
        model, alone = (with_lora(each, lora_dropout=0.1) for each in (model, alone))
        for name, parameter in alone.named_parameters():
            parameter.detach().copy_(whole(model.get_parameter(name).detach()))
    assert torch_ops.report(model).quantized == torch_ops.report(alone).quantized
    results = []
    for each in (model, alone):
        results.append(gradients(each) | {"logits": logits(each)})
        with torch.inference_mode():
            results[-1]["inferred"] = each(tokens()).logits
    assert_trains_alike(*results)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.detach().sub_(0.1 * parameter.grad)
    trained = logits(model)
    if "tp_plan" not in sizes:
        check_generate(model)
    qat.export(model, folder / "out")
    baked, alone = qat.bake(model), qat.bake(alone)
    if recipe != "w8a8":  # A baked model rounds no activations.
        assert torch.equal(logits(baked), trained), folder
        # Shards add up their products in another order, so one process says what must be loaded.
        alone.load_state_dict({name: whole(t) for name, t in baked.state_dict().items()})
        yield folder / "out", logits(alone)


def tensor_parallel(folder):
    from torch_ops import qat, schemes

    # Half of 96 inputs is no whole number of groups of 32, and a row's scale spans both halves.
    for recipe in ("nvfp4", "w4a16", "w8a8", qat.Recipe(schemes.NVFP4(), exact_amax=True)):
        for order in ("prepare first", "parallelize first"):
            check_torchs_styles(recipe, order)
    tp, ep = {"tp_size": 2}, {"tp_size": 2, "ep_size": 2}
    by_head = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
    by_head["model.layers.*.self_attn.o_proj"] = "unit_rowwise"
    table = {"embed_tokens": "w8a16", "lm_head": "w8a16"}
    cases = {
        "split groups": ("dense", "w4a16", tp, {"intermediate_size": 96}),
        "activations": ("biased", "w8a8", tp, {}),
        "tied": ("tied", table | {"*": "nvfp4a16"}, tp, {}),
        "one head": ("biased", "w8a16", tp | {"tp_plan": by_head}, {"num_key_value_heads": 1}),
        "lora": ("biased", "w8a16", tp, {"lora": True}),
        "experts": ("renamed mixture", "nvfp4a16", ep, {"num_local_experts": 4}),
        "experts and fsdp": ("mixture", "w4a16", {"fsdp_size": 2, "ep_size": 2}, {}),
    }
    # Shards would draw other random numbers than one process does, so the mask is a fixed one.
    with mock.patch.object(torch.nn.Dropout, "forward", lambda _, x: x * (x > 0)):
        for name, (kind, recipe, sizes, options) in cases.items():
            yield from check_transformers_plan(folder / name, kind, recipe, sizes, **options)


def assert_frees_gathered_weights(engine):
    from qat_helpers import loss_of
    from torch.multiprocessing.reductions import StorageWeakRef

    from torch_ops.qat import layers

    def note(layer, *_):
        weights = [getattr(layer, name) for name in layer.weight_names(layer)]
        assert all(weight.numel() for weight in weights)
        gathered.extend(StorageWeakRef(weight.untyped_storage()) for weight in weights)

    gathered = []
    hooks = [layer.register_forward_pre_hook(note) for layer, _ in layers.prepared_in(engine)]
    with torch.random.fork_rng():
        loss = loss_of(engine)
    assert gathered and all(storage.expired() for storage in gathered)
    engine.backward(loss * 0)
    for hook in hooks:
        hook.remove()


def deepspeed(folder):
    import deepspeed
    from qat_helpers import logits, loss_of, tokens
    from transformers.integrations import HfDeepSpeedConfig

    from torch_ops import qat

    deepspeed.comm.torch.build_shm_op = lambda: None  # which takes minutes, and gloo serves
    nothing_stays = ("param_persistence_threshold", "prefetch_bucket_size", "max_reuse_distance")
    partitioned = {"stage": 3} | {f"stage3_{name}": 0 for name in nothing_stays}
    cases = {
        "zero2": ("tied", "nvfp4a16", {"stage": 2, "reduce_bucket_size": 10**6}),
        "zero3": ("tied", "nvfp4a16", partitioned),
        "zero3-experts": ("mixture", "w4a16", partitioned),
        "zero3-lora": ("dense", "nvfp4a16", partitioned),
        "zero3-conv1d": ("gpt2", "w4a16", partitioned),
        "zero3-defaults": ("dense", "w4a16", {"stage": 3}),
    }
    for name, (kind, recipe, zero) in cases.items():
        model, assert_took_that_step = twins(kind, recipe, name.endswith("lora"))
        config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
        config |= {
            "zero_optimization": {"reduce_bucket_size": 10**6} | zero,
            "gradient_clipping": 0,
        }
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        qat.prepare(model, recipe)  # whose parameters ZeRO-3 has emptied by now
        if zero is partitioned:
            assert_frees_gathered_weights(engine)
        engine.backward(loss_of(engine))
        engine.step()
        assert_took_that_step(before := logits(engine))
        trained = logits(qat.calibrate(engine, [tokens(seed=dist.get_rank())]))
        assert not torch.equal(trained, before)
        if name in ("zero3-lora", "zero3-defaults"):
            check_generate(model)
        for inner, holder in (("engine", engine), ("module", engine.module)):
            qat.export(holder, folder / f"{name}-{inner}")
            yield folder / f"{name}-{inner}", trained
        if not name.endswith("lora"):
            qat.bake(engine.module)
            assert torch.equal(logits(engine), trained), name

    # As a Trainer has it: transformers partitions each model that it builds from now on.
    stock = twins("dense", "w4a16")[0]
    stock.save_pretrained(folder / "source")
    dist.barrier()
    config |= {"zero_optimization": partitioned}
    setting = HfDeepSpeedConfig(config)
    model = qat.prepare(type(stock).from_pretrained(folder / "source"), "w4a16")
    engine = deepspeed.initialize(model=model, config=config)[0]
    assert setting.is_zero3() and not model.lm_head.weight.numel()
    qat.export(engine, folder / "partitioned")
    del setting
    yield folder / "partitioned", logits(qat.prepare(stock, "w4a16"))


def main(way, folder):
    from qat_helpers import load, logits

    torch.set_num_threads(1)
    rank, timeout = int(os.environ["RANK"]), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    exported = [*globals()[way](folder)]
    dist.barrier()
    dist.destroy_process_group()  # within which compressed-tensors does not load
    for path, trained in exported[rank::2]:
        assert torch.equal(logits(load(path)), trained), path


if __name__ == "__main__":
    from conftest import let_torchvision_import

    let_torchvision_import()
    main(sys.argv[1], Path(sys.argv[2]))
