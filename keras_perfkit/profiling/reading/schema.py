"""The fields that we use of a trace, and of a request for one, so that neither needs TensorFlow.

Fields that are left out survive parsing and writing. A test holds the numbers to TensorFlow's.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field has its number and its type, in a list if it repeats.
MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "XSpace": {"planes": (1, ["XPlane"])},
    "XPlane": {
        "id": (1, "int64"),
        "name": (2, "string"),
        "lines": (3, ["XLine"]),
        "event_metadata": (4, ["EventMetadataEntry"]),
        "stat_metadata": (5, ["StatMetadataEntry"]),
        "stats": (6, ["XStat"]),
    },
    "EventMetadataEntry": {"key": (1, "int64"), "value": (2, "XEventMetadata")},
    "StatMetadataEntry": {"key": (1, "int64"), "value": (2, "XStatMetadata")},
    "XEventMetadata": {"id": (1, "int64"), "name": (2, "string"), "stats": (5, ["XStat"])},
    "XStatMetadata": {"id": (1, "int64"), "name": (2, "string")},
    "XLine": {
        "id": (1, "int64"),
        "name": (2, "string"),
        "timestamp_ns": (3, "int64"),
        "events": (4, ["XEvent"]),
    },
    "XEvent": {
        "metadata_id": (1, "int64"),
        "offset_ps": (2, "int64"),
        "duration_ps": (3, "int64"),
        "stats": (4, ["XStat"]),
    },
    "XStat": {
        "metadata_id": (1, "int64"),
        "uint64_value": (3, "uint64"),
        "int64_value": (4, "int64"),
        "str_value": (5, "string"),
        "bytes_value": (6, "bytes"),
        "ref_value": (7, "uint64"),
    },
    "HloProto": {"hlo_module": (1, "HloModuleProto")},
    "HloModuleProto": {"name": (1, "string"), "computations": (3, ["HloComputationProto"])},
    "HloComputationProto": {
        "instructions": (2, ["HloInstructionProto"]),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "HloInstructionProto": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "ShapeProto"),
        "metadata": (7, "OpMetadata"),
        "parameter_number": (9, "int64"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
        "frontend_attributes": (68, "FrontendAttributes"),
    },
    "FrontendAttributes": {"map": (1, ["AttributeEntry"])},
    "AttributeEntry": {"key": (1, "string")},
    "ShapeProto": {"dimensions": (3, ["int64"])},
    "OpMetadata": {"op_type": (1, "string"), "op_name": (2, "string")},
    "ProfileRequest": {
        "duration_ms": (1, "uint64"),
        "opts": (4, "ProfileOptions"),
        "repository_root": (5, "string"),
        "session_id": (6, "string"),
        "host_name": (7, "string"),
        "emit_xspace": (9, "bool"),
    },
    "ProfileOptions": {
        "include_dataset_ops": (1, "bool"),
        "host_tracer_level": (2, "uint32"),
        "device_tracer_level": (3, "uint32"),
        "python_tracer_level": (4, "uint32"),
        "version": (5, "uint32"),
        "enable_hlo_proto": (7, "bool"),
        "start_timestamp_ns": (8, "uint64"),
        "duration_ms": (9, "uint64"),
    },
    "ProfileResponse": {"empty_trace": (7, "bool"), "xspace": (8, "XSpace")},
    # The same on the wire, for a server that passes a trace on without parsing it.
    "SentResponse": {
        "tool_data": (6, ["ProfileToolData"]),
        "empty_trace": (7, "bool"),
        "xspace": (8, "bytes"),
    },
    "ProfileToolData": {"name": (1, "string"), "data": (2, "bytes")},
}


def _message_classes(*wanted: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="trace.proto")
    kinds = descriptor_pb2.FieldDescriptorProto
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        if message_name == "XStat":
            message.oneof_decl.add(name="value")
        for name, (number, declared) in fields.items():
            field = message.field.add(name=name, number=number)
            # Stats are most of a trace, and a stat's values then share their memory.
            if message.oneof_decl and name.endswith("_value"):
                field.oneof_index = 0
            field.label = kinds.LABEL_OPTIONAL
            if isinstance(declared, list):
                field.label, declared = kinds.LABEL_REPEATED, declared[0]
            if declared in MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, declared
            else:
                field.type = getattr(kinds, f"TYPE_{declared.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in wanted]


XSpace, HloProto = _message_classes("XSpace", "HloProto")
ProfileRequest, ProfileResponse, SentResponse = _message_classes(
    "ProfileRequest", "ProfileResponse", "SentResponse"
)
