"""Delivery to a JAX mesh. A host's rows come from the sharding, never from its process index."""

import json
import math
import zlib
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reader.assembly import Batch
from reader.placement import describe
from shard_format import UsageError
from shard_format.rows import Array


@dataclass(frozen=True)
class OnMesh:
    mesh: Mesh
    spec: PartitionSpec  # for [rows, sequence]

    def __reduce__(self) -> tuple[Any, ...]:
        """Devices cannot be pickled, so they are found again by id."""
        platform = self.mesh.devices.flat[0].platform
        return _rebuilt, (platform, self.mesh.device_ids, self.mesh.axis_names, self.mesh.axis_types, self.spec)

    def check(self, lead: tuple[int, ...], shapes: dict[str, tuple[int, ...]]) -> None:
        axes = [() if entry is None else (entry,) if isinstance(entry, str) else entry for entry in self.spec]
        if len(axes) > 2 or not {axis for names in axes for axis in names} <= set(self.mesh.axis_names):
            raise UsageError(f"{self.spec} must split [rows, sequence] over the mesh's axes {self.mesh.axis_names}.")
        sizes = [{describe(lead): lead[-1]}, {f"sequence of {s[0]} tokens ({key})": s[0] for key, s in shapes.items()}]
        for names, extents in zip(axes, sizes, strict=False):
            ways = math.prod(self.mesh.shape[name] for name in names)
            for what, extent in extents.items():
                if extent % ways:
                    raise UsageError(f"A {what} does not divide among the {ways} devices of mesh axes {tuple(names)}.")

    def own_rows(self, lead: tuple[int, ...]) -> Array:
        held = np.zeros(lead[-1], bool)
        sharding = NamedSharding(self.mesh, PartitionSpec(*self.spec[:1]))
        for index in sharding.addressable_devices_indices_map(lead[-1:]).values():
            held[index] = True
        return np.flatnonzero(held)

    def deliver(self, batch: Batch, lead: tuple[int, ...], own_rows: Array) -> dict[str, Any]:
        axis = len(lead) - 1
        sharding = NamedSharding(self.mesh, PartitionSpec(*[None] * axis, *self.spec))

        def place(local: Array) -> jax.Array:
            shape = (*lead, *local.shape[len(lead) :])
            if not len(own_rows):
                return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=local.dtype)

            def part(index: Any) -> Array:
                start, stop, _ = index[axis].indices(lead[-1])
                first = int(own_rows.searchsorted(start))
                return local[(*index[:axis], slice(first, first + stop - start), *index[axis + 1 :])]

            return jax.make_array_from_callback(shape, sharding, part)

        return {key: place(local) for key, local in batch.items()}

    def agree(self, lead: tuple[int, ...], facts: dict[str, object]) -> None:
        """One small collective. JAX itself would accept different data for the replicas of an array."""
        if not self.mesh.is_multi_process or not self.mesh.local_devices:
            return
        facts = facts | {"sharding": [str(self.spec), self.mesh.device_ids.tolist()]}
        ours = np.array([[zlib.crc32(json.dumps(fact, sort_keys=True).encode()) for fact in facts.values()]], np.uint32)
        line = Mesh(np.array(sorted(self.mesh.devices.flat, key=lambda device: device.id)), ("devices",))
        shape = (line.size, len(facts))
        spread = jax.make_array_from_callback(shape, NamedSharding(line, PartitionSpec("devices")), lambda _: ours)
        with jax.set_mesh(line):
            gathered = jax.jit(lambda array: array, out_shardings=NamedSharding(line, PartitionSpec()))(spread)
        differs = (np.asarray(gathered.addressable_data(0)) != ours).any(axis=0)
        if differs.any():
            found = "; ".join(f"{name} (here {facts[name]})" for name, bad in zip(facts, differs, strict=True) if bad)
            raise UsageError(f"The hosts' readers differ in {found}. Give all the same settings, snapshot and state.")


def _rebuilt(platform: str, ids: Array, names: tuple[str, ...], types: Any, spec: PartitionSpec) -> OnMesh:
    by_id = {device.id: device for device in jax.devices(platform)}
    return OnMesh(Mesh(np.array([by_id[number] for number in ids.flat]).reshape(ids.shape), names, types), spec)
