"""What we need of DeepSpeed 0.20 that has no public call."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def link_optimizer_state(zero_optimizer: Any) -> None:
    """Lets `safe_get_full_optimizer_state` and its setter work before the first step, which would otherwise do this."""
    zero_optimizer._lazy_init_hp_params_optimizer_state()


def set_reduction_timeout(timeout: timedelta | None) -> None:
    """Gives the next engine its group. One that it made itself would time out after NCCL's default 10 minutes."""
    from deepspeed.utils import groups

    groups._WORLD_GROUP = dist.new_group(timeout=timeout)
