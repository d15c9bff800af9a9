"""Every key of a DeepSpeed file is proven, overridden with a note, or refused."""

import json

import pytest
from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.monitor.config import DeepSpeedMonitorConfig
from deepspeed.runtime.config_utils import DeepSpeedConfigModel
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from tests import faults
from tests.deepspeed_runs import exported_loss, resolve
from tests.launching import ROOT, TOY, assert_layout, assert_same_run, run
from training.launch import deepspeed_keys as keys
from trainyard.errors import UserError

pytestmark = pytest.mark.slow

OFFLOAD = {"device": "cpu", "pin_memory": False}
SMALL_BUCKETS = {"reduce_bucket_size": 100, "allgather_bucket_size": 100}  # the toy has tensors above and below
NO_REUSE = {
    "stage3_max_live_parameters": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 0,
    "stage3_param_persistence_threshold": 0,
}
PROFILING = {
    "steps_per_print": 1,
    "dump_state": True,
    "memory_breakdown": True,
    "wall_clock_breakdown": True,
    "zero_allow_untested_optimizer": True,
    "comms_logger": {"enabled": True, "debug": True, "prof_all": False, "prof_ops": ["all_reduce"], "verbose": True},
    "flops_profiler": {
        "enabled": True,
        "detailed": False,
        "module_depth": 1,
        "output_file": "flops.txt",
        "profile_step": 2,
        "recompute_fwd_factor": 1.0,
        "top_modules": 2,
    },
}
LOSS_SCALE = {
    "consecutive_hysteresis": True,
    "hysteresis": 1,
    "initial_scale_power": 4,
    "loss_scale": 0,
    "loss_scale_window": 2,
    "min_loss_scale": 2,
}
OTHER_REDUCTIONS = {"reduce_scatter": False, "allgather_partitions": False, "contiguous_gradients": False}
# Keys that switch between code paths are also tried apart, since one can hide another.
FILES = {
    "stage1": {
        "zero_optimization": {"stage": 1, **SMALL_BUCKETS, **OTHER_REDUCTIONS, "round_robin_gradients": True},
        "communication_data_type": "bf16",
    },
    "stage2": {
        "zero_optimization": {"stage": 2, **SMALL_BUCKETS, **OTHER_REDUCTIONS, "round_robin_gradients": True},
        "fp16": LOSS_SCALE,
        **PROFILING,
    },
    "stage2_offload": {
        "zero_optimization": {
            "stage": 2,
            **SMALL_BUCKETS,
            "overlap_comm": True,
            "use_multi_rank_bucket_allreduce": False,
            "offload_optimizer": OFFLOAD,
            "round_robin_gradients": True,
        },
        "communication_data_type": "bf16",
    },
    "stage3": {
        "zero_optimization": {
            "stage": 3,
            **SMALL_BUCKETS,
            **NO_REUSE,
            **OTHER_REDUCTIONS,
            "overlap_comm": False,
            "memory_efficient_linear": False,
            "stage3_allgather_sequential": True,
            "sub_group_size": 10,
        },
        **PROFILING,
    },
    "stage3_offload": {
        "zero_optimization": {
            "stage": 3,
            **NO_REUSE,
            "overlap_comm": True,
            "stage3_param_persistence_threshold": 40,
            "stage3_model_persistence_threshold": 40,
            "stage3_use_all_reduce_for_fetch_params": True,
            "sub_group_size": 10,
            "offload_optimizer": OFFLOAD,
            "offload_param": OFFLOAD,
        },
        "communication_data_type": "bf16",
    },
}
SETTINGS = {"max_steps": 8, "learning_rate": 0.03, "weight_decay": 0.1, "gradient_accumulation_steps": 2}


def dotted(content, prefix=""):
    for name, value in content.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run(TOY, tmp_path_factory.mktemp("reference"), **SETTINGS)


def train_under(name, precision, tmp_path, **settings):
    content = json.dumps(FILES[name]).replace("flops.txt", str(tmp_path / "flops.txt"))
    (tmp_path / "ds.json").write_text(content)
    return run(
        TOY, tmp_path / "run", ranks=2, deepspeed=tmp_path / "ds.json", precision=precision, **SETTINGS, **settings
    )


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, precision) for name in FILES for precision in ("fp32", "bf16")), ("stage2", "fp16")],
)
def test_the_export_is_the_model_that_was_evaluated(name, precision, reference, tmp_path):
    result = train_under(name, precision, tmp_path, before=faults.allow_fp16)
    assert_layout(result, 2, FILES[name]["zero_optimization"]["stage"], precision)
    losses = result.series("eval_value_loss")
    assert losses[8] < losses[0] / 2, "an untrained model would pass too easily"
    assert exported_loss(result, precision) == pytest.approx(losses[8], rel=1e-5 if precision == "fp32" else 1e-3)
    if precision == "fp32":
        assert_same_run(result, reference, 1e-4)
    else:
        for metric in ("loss", "grad_norm"):
            assert result.series(metric) == pytest.approx(reference.series(metric), rel=0.05)
    if precision == "fp16":
        assert result.series("loss_scale")[8] in (2**7, 2**8), "from 2**4, it doubles every second step"
    if "round_robin_gradients" in FILES[name]["zero_optimization"]:
        assert '"zero_optimization.round_robin_gradients" is not applied' in result.console


def test_every_key_that_is_passed_on_is_tried():
    tried = {key for content in FILES.values() for key in dotted(content)}
    assert not keys.PASSED_ON - tried


def fields_of(model, prefix):
    for name, field in model.model_fields.items():
        inner = [kind for kind in (field.annotation, *getattr(field.annotation, "__args__", ())) if is_model(kind)]
        if inner and prefix + name not in keys.KNOWN:
            yield from fields_of(inner[0], f"{prefix}{name}.")
        else:
            yield from {prefix + name, prefix + (field.alias or name)}


def is_model(kind):
    return isinstance(kind, type) and issubclass(kind, DeepSpeedConfigModel)


def test_every_key_of_deepspeeds_own_classes_has_a_verdict():
    sections = {
        "zero_optimization.": DeepSpeedZeroConfig,
        "bf16.": DeepSpeedBF16Config,
        "fp16.": DeepSpeedFP16Config,
        "comms_logger.": CommsLoggerConfig,
        "": DeepSpeedMonitorConfig,
    }
    theirs = {key for prefix, model in sections.items() for key in fields_of(model, prefix)}
    assert "zero_optimization.offload_optimizer.super_offload" in theirs
    switches = {f"zero_optimization.{name}" for name in keys.OFFLOAD_SWITCHES}
    assert not theirs - keys.KNOWN - set(keys.ALIASES) - switches
    assert len(keys.KNOWN) == sum(map(len, [keys.PASSED_ON, keys.TAKEN_OVER, keys.OVERRIDDEN, keys.ONLY_VALUE]))


def test_an_overridden_key_is_noted_and_never_reaches_deepspeed(tmp_path):
    options, plain = resolve(tmp_path, {})
    for key, (harmless, _) in keys.OVERRIDDEN.items():
        _, config = resolve(tmp_path, nested(key, 7))
        assert config.for_engine(options, on_gpu=True) == plain.for_engine(options, on_gpu=True), key
        (note,) = config.notes(options)
        assert key in note
        assert not resolve(tmp_path, nested(key, harmless))[1].notes(options)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bf16.bf16_master_weights_and_grads", True),
        ("bfloat16.bf16_optimizer_states", True),
        ("fp16.fp16_master_weights_and_grads", True),
        ("data_types.grad_accum_dtype", "bf16"),
        ("zero_optimization.zero_quantized_nontrainable_weights", True),
        ("zero_optimization.offload_optimizer.ratio", 0.5),
        ("zero_optimization.offload_param.device", "nvme"),
        ("zero_optimization.offload_param.a_future_key", 1),
        ("zero_optimization.offload_param", "cpu"),
        ("zero_optimization.zenflow", {}),
        ("zero_optimization.stage", True),
        ("zero_optimization.cpu_offload", "yes"),
        ("tensor_parallel", {"autotp_size": 2}),
        ("torch_autocast", {"enabled": True}),
        ("communication_data_type", "int8"),
        ("train_batch_size", float("inf")),
    ],
)
def test_other_keys_are_refused_by_name(key, value, tmp_path):
    with pytest.raises(UserError) as caught:
        resolve(tmp_path, nested(key, value))
    assert key.rpartition(".")[2] in str(caught.value) and "ds.json" in str(caught.value)


def test_other_spellings_mean_the_same(tmp_path):
    old = {"stage": 3, "cpu_offload": True, "cpu_offload_param": False, "max_live_parameters": 5}
    options, config = resolve(tmp_path, {"zero_optimization": old, "bfloat16": {"enabled": True}})
    zero = config.for_engine(options, on_gpu=True)["zero_optimization"]
    assert options.precision == "bf16"
    assert zero["offload_optimizer"] == {"device": "cpu"} and "offload_param" not in zero
    assert zero["stage3_max_live_parameters"] == 5
    with pytest.raises(UserError, match='"stage3_max_live_parameters" is set twice'):
        resolve(tmp_path, {"zero_optimization": {**old, "stage3_max_live_parameters": 6}})


@pytest.mark.parametrize(
    ("asked", "precision", "used"),
    [(None, "bf16", "fp32"), ("bf16", "bf16", "bf16"), ("bf16", "fp32", "fp32"), ("fp16", "bf16", "fp32")],
)
def test_ranks_add_their_gradients_in_fp32_unless_asked(asked, precision, used, tmp_path):
    content = {"zero_optimization": {"stage": 2}, "communication_data_type": asked}
    options, config = resolve(tmp_path, content, "--precision", precision)
    assert config.for_engine(options, on_gpu=True)["communication_data_type"] == used
    assert bool(config.notes(options)) == (asked not in (None, used))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_fp16_gradients_accumulate_in_fp32(stage, tmp_path):
    """Under this loss scale the gradient of each of 20 micro-batches fits fp16, and their sum does not."""
    content = {"zero_optimization": {"stage": stage}, "fp16": {"enabled": True, "loss_scale": 2**14}}
    (tmp_path / "ds.json").write_text(json.dumps(content))
    script = ROOT / "tests/equal_rows_script.py"
    settings = {"global_batch_size": 600, "max_steps": 1}
    exact = run(script, tmp_path / "exact", **settings)
    layout = {"deepspeed": tmp_path / "ds.json", "max_tokens_per_device": 30, "before": faults.allow_fp16}
    result = run(script, tmp_path / "fp16", **layout, **settings)
    assert_layout(result, 1, stage, "fp16")
    assert result.series("grad_norm") == pytest.approx(exact.series("grad_norm"), rel=0.01)
