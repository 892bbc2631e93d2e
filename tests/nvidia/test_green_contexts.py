"""A green context confines kernels to some of the SMs. `hopper` must launch in it, and not beside it."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import lowprec
from tests.helpers.support import assert_rows_close, exact_product, needs_nvrtc, operands, uneven
from tests.nvidia.hopper_facts import on_hopper

pytestmark = [pytest.mark.nvidia, needs_nvrtc]
NO_CONTEXT = (201, None)


@pytest.mark.parametrize(("current", "pushes"), [((0, 1), False), ((0, 0), True), (NO_CONTEXT, True)])
def test_a_launch_changes_the_context_only_if_that_is_not_its_gpus(current, pushes, monkeypatch):
    from lowprec.backends.nvidia.hopper import launch

    driver = mock.Mock(spec=launch.driver)
    driver.cuCtxGetDevice.return_value = current
    driver.cuCtxPushCurrent.return_value = driver.cuLaunchKernelEx.return_value = (0,)
    monkeypatch.setattr(launch, "driver", driver)
    monkeypatch.setattr(launch, "stream_getter", lambda gpu: lambda: 0)
    kernel = SimpleNamespace(gpu=1, context=None, function=None, configuration=lambda ctas: SimpleNamespace())
    launch.Launch(kernel, 1, {}, [7])(None)
    expected = ["cuCtxPushCurrent", "cuLaunchKernelEx", "cuCtxPopCurrent"] if pushes else ["cuLaunchKernelEx"]
    assert [call[0] for call in driver.mock_calls] == ["cuCtxGetDevice", *expected]


@pytest.mark.gpu
@on_hopper
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_gemm_follows_the_work_before_it_in_a_green_context():
    a, w = operands("fp8_w8a16", uneven(64, 1024), uneven(256, 1024))
    with lowprec.override(lowprec_backend="scaled_mm=hopper"):
        lowprec.scaled_mm(a, w)
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
        try:
            torch.cuda._sleep(100_000_000)
            out = lowprec.scaled_mm(a * 2, w)
        finally:
            green.pop_context()
    assert_rows_close(out, 2 * exact_product(a, w))
