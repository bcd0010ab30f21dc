"""A GGUF file in memory, made by llama.cpp's own converter."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import gguf
import numpy as np
import torch
from conversion import ModelType, get_model_architecture, get_model_class
from gguf import GGMLQuantizationType as Kind

import llama_peer
import vocabulary
from checkpoint import Checkpoint, Json


class Stored(NamedTuple):
    """A tensor, or one row of it: floats as they are, any other kind as the bytes of its blocks."""

    kind: Kind
    data: np.ndarray


@dataclass(frozen=True)
class Gguf:
    architecture: str
    keys: dict[str, gguf.GGUFValue]
    tensors: dict[str, Stored]

    @classmethod
    def read(cls, *parts: Path) -> Self:
        readers = [gguf.GGUFReader(part) for part in parts]
        keys = {
            name: gguf.GGUFValue(field.contents(), *field.types)
            for name, field in readers[0].fields.items()
            if not name.startswith(("GGUF.", "split."))
        }
        tensors = {it.name: Stored(it.tensor_type, np.array(it.data)) for reader in readers for it in reader.tensors}
        return cls(keys.pop("general.architecture").value, keys, tensors)

    def write(self, folder: Path, tensors_a_part: int = 0, name: str = "model.gguf") -> list[Path]:
        """Returns the files in order. The first of a split set holds the metadata and no tensor."""
        split = {"split_max_tensors": tensors_a_part, "small_first_shard": tensors_a_part > 0}
        writer = gguf.GGUFWriter(folder / name, self.architecture, **split)
        for key, value in self.keys.items():
            writer.add_key_value(key, value.value, value.type, value.sub_type)
        for key, tensor in self.tensors.items():
            writer.add_tensor(key, tensor.data, raw_dtype=tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return sorted(folder.glob("*.gguf"))

    def __getitem__(self, key: str) -> Any:
        return self.keys[f"{self.architecture}.{key}"].value

    def with_keys(self, changes: dict[str, int | None]) -> Self:
        """Set keys of the architecture to counts, or remove them with None."""
        keys = dict(self.keys)
        for key, value in changes.items():
            if value is None:
                del keys[f"{self.architecture}.{key}"]
            else:
                keys[f"{self.architecture}.{key}"] = gguf.GGUFValue(value, gguf.GGUFValueType.UINT32)
        return replace(self, keys=keys)

    def dequantized(self) -> Self:
        plain = {name: Stored(Kind.F32, gguf.dequantize(it.data, it.kind)) for name, it in self.tensors.items()}
        return replace(self, tensors=plain)


def convert(model: Checkpoint, file_type: str, switches: dict[str, bool], **options: bool) -> Gguf:
    """What `convert_hf_to_gguf.py` writes for `model`, with a byte-level tokenizer in place of the family's own.

    The converter takes `switches` as attributes of its class, and `options` as arguments.
    """
    family = get_model_class(get_model_architecture(model.config, ModelType.TEXT))
    family = getattr(family, "Ministral3Model", family)  # Mistral 3's converter only hands its work to this one.
    own_tokenizer = {
        "model_arch": family.model_arch,
        "set_vocab": family._set_vocab_gpt2,
        "get_vocab_base_pre": lambda *_: "gpt-2",
    }
    with TemporaryDirectory() as scratch:
        folder = model.write(Path(scratch, "tiny"))
        if "tokenizer.json" not in model.sidecars:
            write_tokenizer(folder)
        converter = type(family.__name__, (family,), own_tokenizer | switches)
        # transformers would fill in experts for a dense Nemotron-H, and the converter would believe them.
        config = {"hparams": dict(model.config)} if model.config["model_type"] == "nemotron_h" else {}
        converter(folder, gguf.LlamaFileType[file_type], folder / "model.gguf", eager=True, **options, **config).write()
        return Gguf.read(folder / "model.gguf")


def convert_projector(model: Checkpoint, file_type: str) -> Gguf:
    """What `convert_hf_to_gguf.py --mmproj` writes for `model`."""
    family = get_model_class(get_model_architecture(model.config, ModelType.MMPROJ), mmproj=True)
    with TemporaryDirectory() as scratch:
        folder = model.write(Path(scratch, "tiny"))
        family(folder, gguf.LlamaFileType[file_type], folder / "mmproj.gguf", eager=True).write()
        return Gguf.read(folder / "mmproj.gguf")


def write_tokenizer(folder: Path) -> None:
    """llama.cpp wants a merge, so the last spare token becomes two bytes 0xFF, which no UTF-8 text holds."""
    vocabulary.write(folder)
    tokenizer: Json = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {token["content"]: token["id"] for token in tokenizer["added_tokens"][:-1]}
    tokenizer["model"]["vocab"]["ÿÿ"] = tokenizer["added_tokens"].pop()["id"]
    tokenizer["model"]["merges"] = [["ÿ", "ÿ"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


class Quantizer:
    """Gives a checkpoint and its GGUF the very same quantized values.

    The converter stacks, splits and reorders rows but keeps each whole, so a row's values find its blocks again.
    """

    def __init__(self, kinds: dict[str, str]) -> None:
        self.kinds = kinds
        self.rows: dict[bytes, Stored] = {}

    def rounded(self, model: Checkpoint) -> Checkpoint:
        tensors = dict(model.tensors)
        for name, tensor in model.tensors.items():
            kind = next((Kind[kind] for pattern, kind in self.kinds.items() if re.search(pattern, name)), None)
            if kind is None or tensor.ndim == 1:
                continue
            if "kv_b_proj" in name:  # Its keys' half is stored transposed.
                heads = tensor.unflatten(0, (model.config["num_attention_heads"], -1))
                keys, values = heads.split([model.config["qk_nope_head_dim"], model.config["v_head_dim"]], 1)
                tensors[name] = torch.cat([self.round(keys.mT, kind).mT, self.round(values, kind)], 1).flatten(0, 1)
            else:
                tensors[name] = self.round(tensor, kind)
        return replace(model, tensors=tensors)

    def round(self, tensor: torch.Tensor, kind: Kind) -> torch.Tensor:
        blocks = llama_peer.quantize(tensor.float().flatten(0, -2).numpy(), kind)
        values = gguf.dequantize(blocks, kind)
        self.rows |= {row.tobytes(): Stored(kind, data) for row, data in zip(values, blocks, strict=True)}
        return torch.from_numpy(values).reshape(tensor.shape)

    def packed(self, file: Gguf) -> Gguf:
        """`file`, converted in f32 from a `rounded` checkpoint, with the blocks put back."""
        tensors = dict(file.tensors)
        for name, (_, data) in file.tensors.items():
            values = [row.tobytes() for row in data.reshape(-1, data.shape[-1])]
            if values[0] in self.rows:
                blocks = np.stack([self.rows[row].data for row in values])
                tensors[name] = Stored(self.rows[values[0]].kind, blocks.reshape(*data.shape[:-1], -1))
        missed = {Kind[kind] for kind in self.kinds.values()} - {tensor.kind for tensor in tensors.values()}
        assert not missed, f"no tensor has the type {missed}"
        return replace(file, tensors=tensors)
