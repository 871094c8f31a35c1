"""tf.Example, declared to protobuf directly so that neither TensorFlow nor TFDS has to be imported."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from beam_jobs.sources.reading import BadRecord

_Field = descriptor_pb2.FieldDescriptorProto


def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    kinds = {"bytes_list": _Field.TYPE_BYTES, "float_list": _Field.TYPE_FLOAT, "int64_list": _Field.TYPE_INT64}
    for number, (kind, scalar) in enumerate(kinds.items(), 1):
        values = file.message_type.add(name=kind.title())
        values.field.add(name="value", number=1, type=scalar, label=_Field.LABEL_REPEATED)
        feature.field.add(name=kind, number=number, type_name=f".{values.name}", oneof_index=0)
    entry = file.message_type.add(name="Entry")  # on the wire, a map is a list of these
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature")
    features = file.message_type.add(name="Features")
    features.field.add(name="feature", number=1, type_name=".Entry", label=_Field.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name=".Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


Example = _example_class()


def parse_example(serialized: bytes) -> dict[str, Any] | BadRecord:
    """A list of one string is that string. TFDS's nested name `meta/text` becomes `meta.text`."""
    try:
        example = Example.FromString(serialized)
    except DecodeError:
        return BadRecord("the record is not a tf.Example")
    record = {}
    for entry in example.features.feature:
        kind = entry.value.WhichOneof("kind")
        values = getattr(entry.value, kind).value[:] if kind else []
        if kind == "bytes_list":
            values = [value.decode(errors="surrogateescape") for value in values]
        record[entry.key.replace("/", ".")] = values[0] if kind == "bytes_list" and len(values) == 1 else values
    return record


def serialize_ids(name: str, ids: list[int]) -> bytes:
    example = Example()
    example.features.feature.add(key=name).value.int64_list.value.extend(ids)
    return bytes(example.SerializeToString())
