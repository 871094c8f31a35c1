"""Which slice of each batch a process takes, where `to_torch` was not told."""

import os
from dataclasses import replace
from typing import cast

import torch

from reader.pytorch.keys import ToTorch
from reader.settings import Settings
from shard_format import UsageError

World = tuple[int, int]  # this process's rank, and the number of processes


def process_group() -> World | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def launched_as() -> World:
    """Returns what torchrun has told the process, which may not have joined its group yet."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def in_world(settings: Settings, world: World) -> Settings:
    """Returns the settings with this process's slice. A rank and a world size that were given come first."""
    placement = cast(ToTorch, settings.placement)
    count = placement.world_size or world[1]
    index = placement.rank
    if index is None:
        if count not in (1, world[1]) and world[1] > 1:
            raise UsageError(
                f"There are {world[1]} processes for a world_size of {count}. Give to_torch() the rank too."
            )
        index = world[0] % count
    if index >= count:
        raise UsageError(f"rank must be below the world_size {count}, not {index}.")
    settings = replace(settings, placement=replace(placement, index=index, count=count))
    settings.check_placement(with_lengths=False)
    return settings
