"""What a user chooses about a core, and the sizes that follow from it."""

import dataclasses
import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import BitdialError
from .settings_file import read_settings

WORD_BYTES = 8
"""The unit of every scratchpad and memory address, and the multiple that channels are padded to."""

LOOKUP_SLOTS = 2
"""The lookup memory holds the tables of this many layers, so that one can be loaded while another is read."""

CHOICES: dict[str, tuple[int, ...]] = {
    "rows": (16, 32, 64),
    "columns": (8, 16, 32, 64),
    "lanes": (4, 8, 16, 32),
    "scratchpad_kib": (4, 8, 16, 32, 64, 128, 256, 512),
    "accumulator_depth": (16, 32, 64, 128, 256, 512, 1024),
    "weight_fifo_kib": (1, 2, 4, 8, 16, 32, 64),
    "axi_bits": (32, 64, 128),
    "address_bits": (32, 40, 48, 64),
    "fold_planes": (False, True),
    "depthwise_taps": (1, 3),
    "transformers": (False, True),
}
"""The fields that shape the hardware, with their valid values."""

FOLDING_ROWS = 64
"""Only an array of this many rows can fold planes, since each quarter of it must be a row of cells."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """A core and the memory that it is simulated with. The defaults are the `reference` preset."""

    rows: int = 64
    """Activations that enter the array each cycle."""
    columns: int = 32
    """Output channels computed at once."""
    lanes: int = 16
    """Outputs requantized each cycle."""
    scratchpad_kib: int = 256
    accumulator_depth: int = 512
    """Output pixels that one pass can cover. The weights are read once for all of them."""
    weight_fifo_kib: int = 16
    axi_bits: int = 64
    address_bits: int = 32
    fold_planes: bool = True
    """Give rows that would be idle further bit planes. It is switched off unless `rows` is 64."""
    depthwise_taps: int = 3
    """Multipliers in each column, and so the taps of a depthwise kernel that a cycle computes."""
    transformers: bool = True
    """Build the row unit and int16 tensors. It is switched off unless `columns` is 16 or more."""
    ecp5_adders: bool = False
    """Build adders from the ECP5's carry cells. The core is smaller, and suits no other FPGA."""
    memory_bytes_per_cycle: float = 5
    """The memory's bandwidth, for reads and writes together. Only the simulator and the cost model use it."""
    memory_latency: int = 40
    """Cycles from a request to its answer. Only the simulator and the cost model use it."""

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if type(value) not in (int, type(choices[0])) or value not in choices:
                valid = ", ".join(map(str, choices)).lower()
                raise BitdialError(f"{name} must be one of {valid}, not {value!r}")
        object.__setattr__(self, "fold_planes", bool(self.fold_planes) and self.rows == FOLDING_ROWS)
        object.__setattr__(self, "transformers", bool(self.transformers) and self.can_pair)
        if not self.lanes <= self.columns <= self.rows:
            raise BitdialError(
                f"lanes ({self.lanes}) cannot exceed columns ({self.columns}), "
                f"nor columns exceed rows ({self.rows})"
            )
        if self.columns < self.stream_bytes:
            raise BitdialError(
                f"axi_bits = {self.axi_bits} needs {self.stream_bytes} columns or more, not {self.columns}"
            )
        if type(self.ecp5_adders) is not bool:
            raise BitdialError(f"ecp5_adders must be true or false, not {self.ecp5_adders!r}")
        rate, latency = self.memory_bytes_per_cycle, self.memory_latency
        if type(rate) not in (int, float) or not math.isfinite(rate) or not 0.05 <= rate <= 1024:
            raise BitdialError(f"memory_bytes_per_cycle must be a number from 0.05 to 1024, not {rate!r}")
        if type(latency) is not int or not 1 <= latency <= 10000:
            raise BitdialError(f"memory_latency must be a whole number from 1 to 10000, not {latency!r}")

    @property
    def hardware(self) -> dict[str, int]:
        """The fields that a program depends on, which a core reports in its registers."""
        return {name: getattr(self, name) for name in CHOICES}

    @property
    def design(self) -> dict[str, int]:
        """The fields that the Verilog depends on."""
        return {**self.hardware, "ecp5_adders": self.ecp5_adders}

    @property
    def macs(self) -> int:
        """Multiply-accumulates a cycle with 8-bit weights."""
        return self.rows * self.columns // 8

    @property
    def multipliers(self) -> int:
        """The number of 18x18 multipliers: those of the columns, of the lanes and of the row unit."""
        return self.depthwise_taps * self.columns + 3 * self.lanes + 8 * self.transformers

    @property
    def banks(self) -> int:
        """The number of scratchpad banks, which is also the number of words in a window."""
        return self.rows // WORD_BYTES

    @property
    def tile_words(self) -> int:
        """The words of output for one pixel of a full channel tile."""
        return self.columns // WORD_BYTES

    @property
    def scratchpad_words(self) -> int:
        return self.scratchpad_kib * 1024 // WORD_BYTES

    @property
    def stream_bytes(self) -> int:
        """Weight bytes that move in a cycle. Weights and tables are aligned to this."""
        return max(WORD_BYTES, self.axi_bits // 8)

    @property
    def block_bytes(self) -> int:
        """The size of the weights for one pass, which are one bit for each processing element."""
        return self.rows * self.columns // 8

    @property
    def can_park(self) -> bool:
        """Whether weights can come from the scratchpad. A wider bus is quicker than its port."""
        return self.stream_bytes == WORD_BYTES

    @property
    def can_pair(self) -> bool:
        """Whether half the columns output whole words, so that the array can hold two planes side by side."""
        return self.columns >= 2 * WORD_BYTES


_plain = functools.partial(Config, fold_planes=False, depthwise_taps=1, transformers=False)
"""Makes a configuration without the options, for a chip that has no room for them."""

PRESETS: dict[str, Config] = {
    "tiny": _plain(rows=16, columns=16, lanes=8, scratchpad_kib=32, accumulator_depth=64, weight_fifo_kib=2),
    "reference": Config(),
    "ecp5-85f": _plain(
        columns=64, lanes=8, scratchpad_kib=128, axi_bits=128, ecp5_adders=True, memory_bytes_per_cycle=16
    ),
    "ulx3s-25f": _plain(
        rows=32,
        columns=8,
        lanes=4,
        scratchpad_kib=64,
        weight_fifo_kib=4,
        ecp5_adders=True,
        memory_bytes_per_cycle=1.85,
        memory_latency=20,
    ),
    "ulx3s-85f": Config(ecp5_adders=True, memory_bytes_per_cycle=1.85, memory_latency=20),
    "xc7a35t": _plain(rows=32, columns=16, lanes=8, scratchpad_kib=64, weight_fifo_kib=8),
    "xc7z020": Config(),
}

ConfigSource = Config | str | os.PathLike[str]


def resolve_config(source: ConfigSource) -> Config:
    """Returns the configuration given as a `Config`, a preset's name or the path of a TOML file.

    A file holds fields of `Config`. Those that it leaves out come from the preset that its `preset` key
    names, or else from `reference`.
    """
    if isinstance(source, Config):
        return source
    if not isinstance(source, str | os.PathLike):
        raise BitdialError(f"a configuration is a preset's name, a TOML file or a Config, not {source!r}")
    if isinstance(source, str) and source.lower() in PRESETS:
        return PRESETS[source.lower()]
    path = Path(source)
    if not os.path.isfile(path):
        raise BitdialError(f"{str(path)!r} is neither a file nor a preset ({', '.join(PRESETS)})")
    return read_settings(
        path, ["preset", *(field.name for field in dataclasses.fields(Config))], _from_preset
    )


def _from_preset(preset: object = "reference", **changes: Any) -> Config:
    if (name := str(preset).lower()) not in PRESETS:
        raise BitdialError(f"preset must be one of {', '.join(PRESETS)}, not {name!r}")
    return dataclasses.replace(PRESETS[name], **changes)
