"""The choice of device and precision, on pretended hardware."""

import runpy
import sys

import pytest
import torch

import rlhf
from rlhf.distributed import devices
from rlhf.model.attention import flex
from tests.helpers import ROOT
from tests.rlhf.support import CPU

CUDA = torch.device("cuda")


@pytest.fixture
def gpu(monkeypatch):
    def pretend(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"])

    return pretend


@pytest.mark.parametrize(
    ("capability", "dtype", "has_flex"),
    [((9, 0), torch.bfloat16, True), ((7, 5), torch.float16, False), ((6, 1), torch.float32, False)],
)
def test_each_gpu_gets_its_fastest_precision(capability, dtype, has_flex, gpu):
    gpu(capability)
    assert devices.choose_dtype(rlhf.GRPOConfig(), CUDA) == dtype
    assert devices.choose_dtype(rlhf.GRPOConfig(dtype="float32"), CUDA) == torch.float32
    assert flex.is_available(CUDA) == has_flex


@pytest.mark.parametrize(("is_fast", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_gets_bf16_only_if_it_has_the_instructions(is_fast, dtype, monkeypatch):
    monkeypatch.setattr(devices, "HAS_FAST_BF16", is_fast)
    assert devices.choose_dtype(rlhf.GRPOConfig(), CPU) == dtype


def test_accelerates_mixed_precision_is_honoured_or_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert devices.choose_dtype(rlhf.GRPOConfig(), CPU) == torch.float16
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(rlhf.UserError, match="fp8"):
        devices.choose_dtype(rlhf.GRPOConfig(), CPU)


def test_bf16_on_a_t4_is_refused(gpu):
    gpu((7, 5))
    with pytest.raises(rlhf.UserError, match="dtype='float16'"):
        devices.choose_dtype(rlhf.GRPOConfig(dtype="bfloat16"), CUDA)


@pytest.mark.parametrize("capability", [(7, 0), (6, 1)])
def test_a_gpu_that_torch_was_not_built_for_is_refused(capability, gpu):
    gpu(capability)
    with pytest.raises(rlhf.UserError, match=r"no kernels for this GPU.*device=.cpu."):
        rlhf.device_of(rlhf.GRPOConfig())


def test_a_driver_that_torch_cannot_use_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._explain_unused_gpu.cache_clear()
    assert rlhf.device_of(rlhf.GRPOConfig()) == "cpu"
    assert "driver 580" in capsys.readouterr().err
    with pytest.raises(rlhf.UserError, match="finds no such device"):
        rlhf.device_of(rlhf.GRPOConfig(device="cuda"))


@pytest.mark.parametrize(
    ("flags", "launched_on_cpu", "model"),
    [([], "False", "Qwen"), ([], "True", "SmolLM2"), (["--device", "cpu"], "False", "SmolLM2")],
)
def test_the_recipes_preset_follows_the_device(flags, launched_on_cpu, model, gpu, monkeypatch):
    gpu((7, 5))
    configs = []
    monkeypatch.setenv("ACCELERATE_USE_CPU", launched_on_cpu)
    monkeypatch.setattr(rlhf, "grpo", configs.append)
    monkeypatch.setattr(sys, "argv", ["recipe", *flags])
    runpy.run_path(ROOT / "recipes/grpo_gsm8k.py", run_name="__main__")
    assert model in configs[0].model
