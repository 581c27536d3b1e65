"""Small language models that end in different ways, and the KL divergence by its definition."""

import os
import socket
import subprocess
import sys

import torch
from helpers import ROOT
from qat_helpers import SIZES, build, gpt2_or_falcon, transformers

import torch_ops
from torch_ops import qat


def peaked(model):
    """Gives a model logits that are far from uniform, and large enough for a cap to matter."""
    norms = [module for module in model.base_model.children() if "Norm" in type(module).__name__]
    norms[-1].weight.detach().normal_(std=6)
    return model


def of_type(model_type, **options):
    settings = SIZES | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | options
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return peaked(transformers.AutoModelForCausalLM.from_config(config))


def biased():
    model = of_type("phi")
    model.lm_head.bias.detach().normal_()
    return model


def _rule_out(head, inputs, logits):
    return logits.index_fill(-1, torch.tensor([0], device=logits.device), -torch.inf)


def ruling_out():
    """Its logits have no form that can be computed in chunks."""
    model = peaked(build())
    model.lm_head.register_forward_hook(_rule_out)
    return model


ENDINGS = {
    "plain": lambda: peaked(build()),
    "tied": lambda: peaked(gpt2_or_falcon("gpt2")),
    "biased": biased,
    "capped": lambda: of_type("gemma2", final_logit_softcapping=3.0),
    "multiplied": lambda: of_type("cohere", logit_scale=0.3),
    "divided": lambda: of_type("granite", logits_scaling=1.7),
    "ruling out": ruling_out,
}


def padded_batch(device="cpu"):
    """Returns a batch with padding at both ends and a masked prompt, and which tokens count."""
    ids = torch.randint(1, 96, (3, 11), generator=torch.Generator().manual_seed(2))
    mask, labels = torch.ones_like(ids), ids.clone()
    mask[0, :3], mask[1, 7:], labels[2, :5] = 0, 0, -100
    counts = torch.ones(3, 10, dtype=torch.bool)
    counts[0, :3], counts[1, 6:], counts[2, :4] = False, False, False
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: tensor.to(device) for name, tensor in batch.items()}, counts.to(device)


def divergences(student, teacher, batch):
    """Returns KL(teacher ‖ student) in float64, at each position but the last."""
    found, expected = (
        each(input_ids=batch["input_ids"], attention_mask=batch.get("attention_mask"))
        .logits[:, :-1]
        .double()
        .clamp(min=-1e30)
        .log_softmax(-1)
        for each in (student, teacher)
    )
    terms = torch.nn.functional.kl_div(found, expected.detach(), reduction="none", log_target=True)
    return terms.sum(-1)


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def trainer_of(model, folder, rows=None, teacher=None, **settings):
    """By default, a step subtracts the gradient itself from the parameters."""
    defaults = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant"}
    defaults |= {"max_grad_norm": 0, "max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    defaults |= {"use_cpu": not next(model.parameters()).is_cuda, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(str(folder), **defaults | settings)
    return qat.DistillationTrainer(model, args, teacher=teacher, train_dataset=rows)


def after_one_step(student, teacher, batch, counts):
    """Returns the loss, and the parameters less its gradient. It leaves `student` as it was."""
    loss = divergences(student.eval(), teacher.eval(), batch)[counts].mean()
    named = {name: p for name, p in student.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(loss, [*named.values()])
    return loss.item(), {
        n: (p.detach().clone(), g) for (n, p), g in zip(named.items(), grads, strict=True)
    }


def assert_took_that_step(parameters, expected, tolerance=1e-3):
    largest = max(grad.norm() for _, grad in expected.values())
    for name, (before, grad) in expected.items():
        error = (before - parameters[name].detach() - grad).norm()
        assert error <= tolerance * (grad.norm() + 0.01 * largest), name


def in_two_processes(arguments, folder):
    """Runs Python twice, in the environment that torchrun would set, and returns all the output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    paths = f"{torch_ops.__path__[0]}/..:{ROOT / 'tests'}:{ROOT / 'tests/support'}"
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    logs, workers = [folder / f"{rank}.log" for rank in range(2)], []
    for rank, log in enumerate(logs):
        own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        with log.open("w") as file:
            command = [sys.executable, *arguments]
            workers.append(subprocess.Popen(command, env=own, stdout=file, stderr=file))
    try:
        codes = [worker.wait(300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs)
    return "".join(log.read_text() for log in logs)
