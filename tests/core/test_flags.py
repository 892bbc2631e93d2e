import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import torch

import lowprec
from tests.core.defaults import DEFAULTS

every_switch = pytest.mark.parametrize(
    "field", [name for name, value in DEFAULTS.items() if isinstance(value, bool)]
)


def test_the_defaults_are_frozen():
    assert lowprec.settings().model_dump() == DEFAULTS
    with pytest.raises(pydantic.ValidationError):
        lowprec.settings().vllm_rocm_use_aiter = True


@pytest.mark.fault(kind="flag-spelling")
@every_switch
def test_every_spelling_of_a_switch(environment, field):
    spellings = {
        True: ["True", " 1 ", "yes", "ON", '"1"', "' true '\r"],
        False: ["0", "FALSE", "No", "\toff\n"],
    }
    spellings[DEFAULTS[field]] += ["", " ", '""']
    for value, texts in spellings.items():
        for text in texts:
            environment(field.upper(), text)
            lowprec.reload()
            assert getattr(lowprec.settings(), field) is value, text


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        ("LOWPREC_BACKEND", " 'Triton' ", "triton"),
        ("LOWPREC_BACKEND", "quantize = triton, NVFP4=reference,", "quantize=triton,nvfp4=reference"),
        ("LOWPREC_DISABLED_BACKENDS", "torch, 'Triton'", ("torch", "triton")),
        ("LOWPREC_DISABLED_BACKENDS", "", ()),
        ("LOWPREC_SPARK_FENCE", "1", "on"),
        ("LOWPREC_TUNING", ' "/Data/My Tuning.json"\r', "/Data/My Tuning.json"),
        ("LOWPREC_SPARK_FENCE", "OFF", "off"),
    ],
)
def test_spellings_of_the_other_flags(environment, variable, text, value):
    environment(variable, text)
    lowprec.reload()
    assert getattr(lowprec.settings(), variable.lower()) == value


@pytest.mark.fault(kind="flag-spelling")
@pytest.mark.parametrize(
    ("variable", "text"),
    [
        *(("VLLM_ROCM_USE_AITER", text) for text in ("2", "enabled", "y", "1.0", "null")),
        ("LOWPREC_SPARK_FENCE", "maybe"),
        ("LOWPREC_DISABLED_BACKENDS", "torch;triton"),
        *(
            ("LOWPREC_BACKEND", text)
            for text in ("quantize=", "=triton", "torch,triton", "a=b=c", "matmul=torch")
        ),
    ],
)
def test_a_bad_value_names_the_variable_and_changes_nothing(environment, variable, text):
    before = lowprec.settings()
    environment("VLLM_ROCM_FP8_PADDING", "0")
    environment(variable, text)
    with pytest.raises(lowprec.LowprecError, match=variable) as caught:
        lowprec.reload()
    assert isinstance(caught.value, ValueError)
    assert lowprec.settings() is before


def test_only_a_reload_reads_the_environment_and_it_says_what_changed(environment):
    lowprec.settings()
    environment("VLLM_ROCM_USE_AITER", "1")
    assert not lowprec.settings().vllm_rocm_use_aiter
    assert lowprec.reload() == {"vllm_rocm_use_aiter": (False, True)}
    assert lowprec.reload() == {}


def test_an_unknown_name_of_ours_warns_and_one_of_vllm_does_not(environment):
    environment("VLLM_ROCM_USE_AITER_MLA", "banana")
    lowprec.reload()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWPREC_BACKND", "triton")
        with pytest.warns(lowprec.LowprecWarning, match="LOWPREC_BACKND.*did you mean 'LOWPREC_BACKEND'"):
            lowprec.reload()


def test_a_lower_case_variable_warns_and_overrides_no_flag(environment):
    environment("LOWPREC_SPARK_FENCE", "on")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("lowprec_spark_fence", "off")
        with pytest.warns(lowprec.LowprecWarning, match="did you mean 'LOWPREC_SPARK_FENCE'"):
            lowprec.reload()
    assert lowprec.settings().lowprec_spark_fence == "on"


def test_overrides_nest_and_end_on_an_error():
    with lowprec.override(vllm_rocm_use_aiter=True):
        with pytest.raises(KeyError), lowprec.override(lowprec_spark_fence="on") as inner:
            raise KeyError
        assert (inner.vllm_rocm_use_aiter, inner.lowprec_spark_fence) == (True, "on")
        assert lowprec.settings().lowprec_spark_fence == "auto"
    assert lowprec.settings().model_dump() == DEFAULTS


def test_an_override_stays_on_top_of_a_reload(environment):
    with lowprec.override(vllm_rocm_use_aiter=True):
        environment("VLLM_ROCM_FP8_PADDING", "0")
        lowprec.reload()
        assert (lowprec.settings().vllm_rocm_use_aiter, lowprec.settings().vllm_rocm_fp8_padding) == (
            True,
            False,
        )
    assert (lowprec.settings().vllm_rocm_use_aiter, lowprec.settings().vllm_rocm_fp8_padding) == (
        False,
        False,
    )


def test_an_override_does_not_read_the_environment(environment):
    lowprec.settings()
    environment("VLLM_ROCM_FP8_PADDING", "banana")
    environment("LOWPREC_DISABLED_BACKENDS", "triton")
    with lowprec.override(vllm_rocm_use_aiter=True) as settings:
        assert settings.model_dump() == DEFAULTS | {"vllm_rocm_use_aiter": True}


@pytest.mark.parametrize(
    "values", [{"use_aiter": True}, {"vllm_rocm_use_aiter": 2}, {"lowprec_backend": "mm=torch"}]
)
def test_an_override_is_validated(values):
    with pytest.raises(lowprec.LowprecError, match=f"(?i){next(iter(values))}"), lowprec.override(**values):
        pass


def test_threads_keep_their_own_overrides_while_others_reload():
    x, workers = torch.randn(4, 64), 4
    expected, all_inside = lowprec.quantize(x, "nvfp4").data, threading.Barrier(workers, timeout=60)

    def work(index):
        for _ in range(20):
            with lowprec.override(vllm_rocm_use_aiter=index % 2):
                all_inside.wait()
                lowprec.reload()
                assert lowprec.settings().vllm_rocm_use_aiter == index % 2
                assert torch.equal(lowprec.quantize(x, "nvfp4").data, expected)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(workers)))
    assert lowprec.settings().model_dump() == DEFAULTS


def test_threads_may_reload_while_python_remembers_missing_folders(monkeypatch):
    """Forgetting those is not safe in two threads at once."""

    # Only while no thread reloads: Python lists that dict, and a garbage collection can interrupt it.
    missing = dict.fromkeys(f"missing-{at}" for at in range(800))
    refilled = threading.Barrier(4, lambda: sys.path_importer_cache.update(missing), timeout=20)

    def work(index):
        for _ in range(50):
            refilled.wait()
            lowprec.reload()

    monkeypatch.setattr(sys, "path_importer_cache", dict(sys.path_importer_cache))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert not any(name.startswith("missing-") for name in sys.path_importer_cache)
