"""`lowbit.json`, which names a checkpoint's files and says how its matrices map to the model."""

import json
import re
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

from lowbit import formats

NAME = "lowbit.json"
VERSION = 1
QUANT_METHOD = "lowbit"  # marks config.json
SHARD_NAME = re.compile(r"lowbit-[0-9a-f]{8}-\d{5}\.safetensors")


@dataclass(frozen=True)
class MatrixEntry:
    format: str
    weights: list[list[str]]  # per stacked weight: its parameter's name, then the names that are tied to it
    calibrated: bool
    notes: list[str]  # per stacked weight, for the report

    def __post_init__(self) -> None:
        formats.named(self.format)


@dataclass(frozen=True)
class Shard:
    name: str
    matrices: list[MatrixEntry]


@dataclass(frozen=True)
class Manifest:
    model_class: str
    low_bit: str | None
    shards: list[Shard]
    companions: dict[str, str]  # the SHA-256 of each tokenizer or processor file that was copied here

    @property
    def bits(self) -> int | None:
        """Of most matrices."""
        names = [entry.format for shard in self.shards for entry in shard.matrices]
        return formats.named(statistics.mode(names)).bits if names else None

    def write(self, folder: Path) -> None:
        (folder / NAME).write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=1), encoding="utf-8")

    @staticmethod
    def read(path: Path) -> "Manifest":
        try:
            fields = json.loads(path.read_bytes())
            version = fields["version"]
            if version == VERSION:
                shards = [Shard(s["name"], [MatrixEntry(**entry) for entry in s["matrices"]]) for s in fields["shards"]]
                if not all(SHARD_NAME.fullmatch(shard.name) for shard in shards):
                    raise ValueError("it names a file that is not a shard")
                low_bit = fields["low_bit"] and formats.resolve(fields["low_bit"]).name
                return Manifest(fields["model_class"], low_bit or None, shards, dict(fields["companions"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Convert the float model again.") from error
        raise ValueError(f"{path} has layout version {version!r}, and this lowbit reads {VERSION}. Upgrade lowbit.")
