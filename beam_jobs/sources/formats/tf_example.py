"""tf.Example, declared to protobuf directly so that neither TensorFlow nor TFDS has to be imported."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from beam_jobs.bad_records import BadRecord
from beam_jobs.sources.io.streams import BAD_BYTES
from shard_format.reasons import Rejection

_Field = descriptor_pb2.FieldDescriptorProto


def _example_class() -> Any:
    """Declares the messages of TensorFlow's example.proto, and returns the class of `Example`."""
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
    """Returns an example's features as a record. TFDS's nested name `meta/text` becomes `meta.text`."""
    try:
        example = Example.FromString(serialized)
    except DecodeError:
        return BadRecord(Rejection.NOT_A_TF_EXAMPLE)
    return {entry.key.replace("/", "."): _feature_value(entry.value) for entry in example.features.feature}


def _feature_value(feature: Any) -> Any:
    """Returns a feature as a list, but a list of one string as that string."""
    kind = feature.WhichOneof("kind")
    if kind is None:
        return []
    values = getattr(feature, kind).value[:]
    if kind != "bytes_list":
        return values
    texts = [value.decode(errors=BAD_BYTES) for value in values]
    return texts[0] if len(texts) == 1 else texts


def serialize_ids(name: str, ids: list[int]) -> bytes:
    """Returns an example whose one feature is these token ids."""
    example = Example()
    example.features.feature.add(key=name).value.int64_list.value.extend(ids)
    return bytes(example.SerializeToString())
