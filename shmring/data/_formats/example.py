"""From a serialised `tf.train.Example` to its features, with protobuf and without TensorFlow."""

import functools
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

_SCHEMA = """
name: "shmring_example.proto"  syntax: "proto2"
message_type { name: "Bytes"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"  oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 label: LABEL_OPTIONAL type_name: ".Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 label: LABEL_OPTIONAL type_name: ".Floats" oneof_index: 0 }
  field { name: "int64" number: 3 label: LABEL_OPTIONAL type_name: ".Integers" oneof_index: 0 } }
message_type { name: "Entry"
  field { name: "name" number: 1 label: LABEL_OPTIONAL type: TYPE_BYTES }
  field { name: "feature" number: 2 label: LABEL_OPTIONAL type_name: ".Feature" } }
message_type { name: "Features"
  field { name: "entries" number: 1 label: LABEL_REPEATED type_name: ".Entry" } }
message_type { name: "Example"
  field { name: "features" number: 1 label: LABEL_OPTIONAL type_name: ".Features" }
  field { name: "feature_lists" number: 2 label: LABEL_OPTIONAL type: TYPE_BYTES } }
"""


def features_of(record: bytes) -> dict[str, Any] | None:
    """By name, in sorted order. None if the record is something else, such as a SequenceExample."""
    try:
        example = _example_class().FromString(record)
    except DecodeError:
        return None
    if example.HasField("feature_lists") or (record and not example.HasField("features")):
        return None
    features: dict[str, Any] = {}
    for entry in example.features.entries:
        name, feature = entry.name.decode(errors="surrogateescape"), entry.feature
        kind = feature.WhichOneof("kind") or "bytes"
        values = getattr(feature, kind).value
        features[name] = values[:] if kind == "bytes" else np.array(values, kind)
    return dict(sorted(features.items()))


@functools.cache
def _example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()  # Our own, so as not to clash with TensorFlow's.
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
