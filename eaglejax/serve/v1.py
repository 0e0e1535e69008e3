"""The message classes of `v1.proto`, built from the descriptors in `v1.binpb`.

Generated Python is tied to the protobuf version that made it, while descriptors load in any. A test
checks that `v1.binpb` matches the .proto.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_BYTES = (files(__package__) / "v1.binpb").read_bytes()
_STORED = descriptor_pb2.FileDescriptorSet.FromString(_BYTES)
_FILE = descriptor_pool.Default().AddSerializedFile(_STORED.file[0].SerializeToString())


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_FILE.message_types_by_name[name])


SERVICE = _FILE.services_by_name["Generator"]
DescribeRequest = _message("DescribeRequest")
DescribeResponse = _message("DescribeResponse")
GenerateRequest = _message("GenerateRequest")
GenerateResponse = _message("GenerateResponse")
SamplingParams = _message("SamplingParams")


def method(channel: Any, name: str) -> Any:
    """Return the callable for the RPC `name`, as a generated stub would have it."""
    found = SERVICE.methods_by_name[name]
    kind = channel.unary_stream if found.server_streaming else channel.unary_unary
    return kind(
        f"/{SERVICE.full_name}/{name}",
        message_factory.GetMessageClass(found.input_type).SerializeToString,
        message_factory.GetMessageClass(found.output_type).FromString,
    )
