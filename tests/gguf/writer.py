"""A GGUF file held in memory, open to tampering, and written by the `gguf` package."""

from dataclasses import dataclass, field

import gguf
import numpy as np

from .encoders import TYPE_IDS, encode_floats


@dataclass
class RawTensor:
    shape: tuple[int, ...]
    type_id: int
    data: np.ndarray

    @classmethod
    def of_floats(cls, values, type_name="F32"):
        values = np.asarray(values, dtype=np.float32)
        return cls(values.shape, TYPE_IDS[type_name], encode_floats(values, type_name)[0])


@dataclass
class Contents:
    metadata: dict = field(default_factory=lambda: {"general.architecture": "qwen3"})
    tensors: dict[str, RawTensor] = field(default_factory=dict)

    def write(self, path, endianness=gguf.GGUFEndian.LITTLE):
        metadata = dict(self.metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), endianess=endianness)
        writer.data_alignment = metadata.get("general.alignment", 32)
        for key, value in metadata.items():
            if isinstance(value, np.ndarray):
                element_type = gguf.GGUFValueType[value.dtype.name.upper()]
                writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, element_type)
            elif type(value) is int and value >= 0:
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data = np.ascontiguousarray(tensor.data).view(np.int8)
            writer.add_tensor(name, data, raw_shape=tensor.shape, raw_dtype=tensor.type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
