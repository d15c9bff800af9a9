"""The DeepSpeed files that other projects ship, with their schedulers and monitors."""

import json

import pytest
import torch
import yaml
from deepspeed.runtime import lr_schedules

from tests import faults
from tests.deepspeed_runs import exported_loss, resolve
from tests.launching import TOY, assert_layout, assert_same_run, run
from training.engines.optimization import learning_rate_at
from trainyard.errors import UserError

pytestmark = pytest.mark.slow

AUTO = "auto"
BATCH = dict.fromkeys(
    ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], AUTO
)
LOSS_SCALE = {
    "loss_scale": 0,
    "loss_scale_window": 1000,
    "initial_scale_power": 16,
    "hysteresis": 2,
    "min_loss_scale": 1,
}
AUTO_PRECISION = {"fp16": {"enabled": AUTO, **LOSS_SCALE}, "bf16": {"enabled": AUTO}}
QUIET = {"steps_per_print": 2000, "wall_clock_breakdown": False}
ON_CPU = {"device": "cpu", "pin_memory": True}
NOT_OFFLOADED = {"device": "none", "pin_memory": True}
ALL_AUTO_DECAY = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], AUTO),
}


def replicated_weights(stage, bucket, overlap_comm, **more):
    buckets = {"allgather_bucket_size": bucket, "reduce_bucket_size": bucket}
    switches = dict.fromkeys(["allgather_partitions", "reduce_scatter", "contiguous_gradients"], True)
    return {"zero_optimization": {"stage": stage, "overlap_comm": overlap_comm, **buckets, **switches, **more}}


def sharded_weights(offload, overlap_comm, **more):
    zero = {
        "stage": 3,
        "offload_optimizer": offload,
        "offload_param": offload,
        "overlap_comm": overlap_comm,
        "contiguous_gradients": True,
        "stage3_gather_16bit_weights_on_model_save": True,
        **dict.fromkeys(["sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"], 1e9),
        **dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], AUTO),
        "stage3_param_persistence_threshold": AUTO,
    }
    return {"zero_optimization": {**zero, **more}}


def adamw(**params):
    return {"optimizer": {"type": "AdamW", "params": params}}


LLAMA_FACTORY = {
    **BATCH,
    **AUTO_PRECISION,
    "zero_allow_untested_optimizer": True,
    "comms_config": {"verbose": False},
    "monitor_config": {"enabled": True, "tag": "DeepSpeedMonitor", "csv_monitor": {"enabled": False}},
}
SWIFT = {**BATCH, **AUTO_PRECISION, **QUIET}
ACCELERATE = {
    **BATCH,
    **QUIET,
    **adamw(lr=AUTO, weight_decay=AUTO, torch_adam=True, adam_w_mode=True),
    "gradient_accumulation_steps": 1,
    "fp16": {"enabled": True, **LOSS_SCALE},
    "scheduler": ALL_AUTO_DECAY,
}
STOCK = {
    "LLaMA-Factory z0": {**LLAMA_FACTORY, **replicated_weights(0, 5e8, False, round_robin_gradients=True)},
    "LLaMA-Factory z2": {**LLAMA_FACTORY, **replicated_weights(2, 5e8, False, round_robin_gradients=True)},
    "LLaMA-Factory z2 offload": {
        **LLAMA_FACTORY,
        **replicated_weights(2, 5e8, False, round_robin_gradients=True, offload_optimizer=ON_CPU),
    },
    "LLaMA-Factory z3 offload": {**LLAMA_FACTORY, **sharded_weights(ON_CPU, False)},
    "ms-swift zero2": {
        **SWIFT,
        **replicated_weights(2, 2e8, True, offload_optimizer=NOT_OFFLOADED),
        **adamw(lr=AUTO, betas=AUTO, eps=AUTO, weight_decay=AUTO),
        "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": AUTO, "warmup_num_steps": AUTO}},
    },
    "ms-swift zero3": {
        **SWIFT,
        **sharded_weights(NOT_OFFLOADED, True, zero_quantized_weights=False, zero_quantized_gradients=False),
    },
    "Accelerate stage 1": {**ACCELERATE, **replicated_weights(1, 2e8, True, reduce_bucket_size=AUTO)},
    "Accelerate stage 3 offload": {
        **ACCELERATE,
        **sharded_weights(ON_CPU, True, stage3_gather_16bit_weights_on_model_save=AUTO),
    },
    "CosyVoice": {
        **replicated_weights(2, 5e8, False, offload_optimizer=NOT_OFFLOADED),
        **adamw(lr=0.001, weight_decay=0.0001, torch_adam=True, adam_w_mode=True),
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "steps_per_print": 100,
        "gradient_clipping": 5,
        "fp16": {
            **LOSS_SCALE,
            "enabled": False,
            "auto_cast": False,
            "loss_scale_window": 256,
            "consecutive_hysteresis": False,
        },
        "bf16": {"enabled": False},
        "zero_force_ds_cpu_optimizer": False,
    },
}


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_file_trains_as_it_is(name, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(STOCK[name]))
    settings = {"ranks": 2, "deepspeed": tmp_path / "ds.json", "max_steps": 12, "before": faults.allow_fp16}
    result = run(TOY, tmp_path / "run", **settings)
    precision = "fp16" if name.startswith("Accelerate") else "fp32"
    assert_layout(result, 2, STOCK[name]["zero_optimization"]["stage"], precision)
    losses = result.series("eval_value_loss")
    assert losses[12] < losses[0]
    assert exported_loss(result, precision) == pytest.approx(losses[12], rel=1e-3 if precision == "fp16" else 1e-5)


def rates_of_deepspeed(kind, params, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = getattr(lr_schedules, kind)(optimizer, **params)
    rates = {}
    for step in range(1, steps + 1):  # as its engine does: the optimizer first, then the scheduler
        rates[step] = optimizer.param_groups[0]["lr"]
        scheduler.step()
    return rates


@pytest.mark.parametrize("warmup_type", [{}, {"warmup_type": "linear"}], ids=["log", "linear"])
@pytest.mark.parametrize(
    ("kind", "params", "steps_ahead"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.05, "warmup_max_lr": 0.25}, 0),
        ("WarmupDecayLR", {"warmup_min_lr": 0.05, "warmup_max_lr": 0.25, "total_num_steps": 20}, 1),
        ("WarmupCosineLR", {"warmup_min_ratio": 0.2, "cos_min_ratio": 0.1, "total_num_steps": 20}, 0),
        ("WarmupCosineLR", {"total_num_steps": 20}, 0),
    ],
)
def test_a_scheduler_gives_deepspeeds_rates(kind, params, steps_ahead, warmup_type, tmp_path):
    """DeepSpeed spends two steps on its lowest rate. The warm-up here is ahead by those, and the linear fall by one."""
    params = {**params, **warmup_type, "warmup_num_steps": 6}
    options, _ = resolve(tmp_path, {**adamw(lr=0.5), "scheduler": {"type": kind, "params": params}})
    assert options.max_steps == params.get("total_num_steps")
    theirs = rates_of_deepspeed(kind, params, 22)
    for step in range(1, 21):
        if step < 6:
            expected = theirs[step + 2]
        elif step <= 7:
            expected = params.get("warmup_max_lr", 0.5)
        else:
            expected = theirs[step + steps_ahead]
        assert learning_rate_at(step, 20, options) == pytest.approx(expected), step


def test_a_scheduler_without_values_yields_to_the_users_schedule(tmp_path):
    options, config = resolve(tmp_path, {"scheduler": ALL_AUTO_DECAY}, "--warmup_steps", "3")
    assert (options.lr_scheduler_type, options.warmup_type, options.warmup_steps) == ("linear", "log", 3)
    assert not config.notes(options)
    options, config = resolve(tmp_path, {"scheduler": ALL_AUTO_DECAY}, "--lr_scheduler_type", "constant")
    assert (options.lr_scheduler_type, options.warmup_type) == ("constant", "linear")
    assert '"scheduler" is not applied' in config.notes(options)[0]


def test_a_run_that_began_without_following_the_scheduler_goes_on_so(tmp_path):
    path = tmp_path / "ds.json"
    path.write_text("{}")
    settings = {"deepspeed": path, "max_steps": 4, "warmup_steps": 3}
    unbroken = run(TOY, tmp_path / "unbroken", **settings)
    stored = run(TOY, tmp_path / "run", stop_at_step=1, **settings).path / "config.yaml"
    stored.write_text(yaml.safe_dump({"lr_scheduler_type": "cosine"}))  # it had no warmup_type
    path.write_text(json.dumps({"scheduler": ALL_AUTO_DECAY}))
    assert_same_run(run(TOY, tmp_path / "run", **settings), unbroken)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        (5, "must be an object"),
        ({"warmup_min_lr": 0.1}, "needs a warmup_max_lr"),
        ({"cos_min_ratio": 0.1}, "not a parameter of WarmupLR"),
    ],
)
def test_a_scheduler_that_cannot_be_followed_is_refused(params, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        resolve(tmp_path, {"scheduler": {"type": "WarmupLR", "params": params}})


def test_monitors_become_trackers(tmp_path):
    monitors = {
        "tensorboard": {"enabled": True, "output_path": "elsewhere"},
        "wandb": {"enabled": True, "team": "ours", "project": "speech"},
        "comet": {"enabled": False, "api_key": "secret", "mode": "get"},
        "csv_monitor": {"enabled": True, "job_name": "job"},
    }
    options, config = resolve(tmp_path, monitors)
    assert options.report_to == ["tensorboard", "wandb"]
    assert config.tracker_variables() == {"WANDB_ENTITY": "ours", "WANDB_PROJECT": "speech"}
    assert [note.split('"')[1] for note in config.notes(options)] == ["tensorboard.output_path", "csv_monitor"]
    assert not set(monitors) & set(config.for_engine(options, on_gpu=True))

    options, config = resolve(tmp_path, monitors, "--report_to", "none")
    assert options.report_to == []
    assert '"wandb" is not applied' in config.notes(options)[-1]
