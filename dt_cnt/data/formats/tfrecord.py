"""Reading TFRecord files of tf.train.Example, without TensorFlow and without reading ahead."""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from dt_cnt.errors import UserError

MAX_RECORD_BYTES = 512 << 20  # the longest real episodes take about 60 MB


class BadRecordError(ValueError):
    """A record is cut short or fails its checksum."""


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _masked_crc(length) + payload + _masked_crc(payload)


def records(stream: Any) -> Iterator[bytes]:
    """Yield the payload of each record in a binary stream, after checking its CRCs."""
    while head := stream.read(12):
        if head[8:] != _masked_crc(head[:8]):
            raise BadRecordError("a record's length fails its checksum")
        [length] = struct.unpack("<Q", head[:8])
        if length > MAX_RECORD_BYTES:
            limit = f"the limit is {MAX_RECORD_BYTES:,}"
            raise BadRecordError(f"a record claims {length:,} bytes; {limit}")
        payload, crc = stream.read(length), stream.read(4)
        if len(crc) < 4:
            raise BadRecordError("it ends inside a record")
        if crc != _masked_crc(payload):
            raise BadRecordError("a record fails its checksum")
        yield payload


@cache
def _example_class() -> Any:
    """Declare tf.train.Example's wire format, in a pool that cannot clash with TensorFlow's."""
    kind = descriptor_pb2.FieldDescriptorProto
    one, many = kind.LABEL_OPTIONAL, kind.LABEL_REPEATED
    messages: dict[str, list[tuple[str, Any, Any]]] = {
        "Bytes": [("value", many, kind.TYPE_BYTES)],
        "Floats": [("value", many, kind.TYPE_FLOAT)],
        "Ints": [("value", many, kind.TYPE_INT64)],
        "Feature": [("bytes", one, "Bytes"), ("floats", one, "Floats"), ("ints", one, "Ints")],
        "Pair": [("key", one, kind.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("pairs", many, "Pair")],
        "Example": [("features", one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        declared = file.message_type.add(name=name)
        for number, (field, label, field_type) in enumerate(fields, 1):
            key = "type_name" if isinstance(field_type, str) else "type"
            typed: dict[str, Any] = {key: field_type}
            declared.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_example(payload: bytes, where: object) -> dict[str, Any]:
    """Return each feature's list of bytes, floats or integers."""
    try:
        pairs = _example_class().FromString(payload).features.pairs
    except message.DecodeError:
        raise UserError(f"{where} holds a record that is not a tf.train.Example.") from None
    return {p.key: p.value.bytes.value or p.value.floats.value or p.value.ints.value for p in pairs}
