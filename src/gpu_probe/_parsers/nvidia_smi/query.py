"""Parses `nvidia-smi -q`. A key belongs to the last heading, because pasting can lose the indentation."""

import re
from collections.abc import Iterator

from gpu_probe._parsers.nvidia_smi.cells import ADDRESS, MAX_GPUS, Cells, lost_lines
from gpu_probe._parsers.nvidia_smi.names import field_of

# Keys under these headings mean nothing without them, so an excerpt can start at such a heading.
_OPENING_HEADINGS = {
    *("ECC Mode", "ECC Errors", "Volatile", "Aggregate", "Retired Pages", "Remapped Rows"),
    *("Link Width", "Fabric", "Health", "Power Readings", "GPU Power Readings"),
}
_HEADING_ENDS = tuple(_OPENING_HEADINGS)
_PERIODS = {"ecc errors": "volatile", "volatile": "volatile", "aggregate": "aggregate"}
_IDENTITY_FIELDS = ("name", "address", "uuid")
# nvidia-smi indents by four spaces, so any text before such a gap was added by another program.
_UNKNOWN_PREFIX = re.compile(r"\s{0,40}\S(?:(?! : ).){0,200}?\s{4}(?=[A-Z])")
_BEFORE_A_REMARK = re.compile(
    r"[*_]?(-?\d[\d.]*(?: ?(?:x|C|W|%|MHz|MiB))?|Yes|No|(?:Not )?Active|Enabled|Disabled|None|Completed|Success|True)"
    r"(?:$|[*_!?]|\s+[^\s\d])"
)


class Query:
    name = "nvidia-smi -q"
    _FIRST = re.compile(r"=NVSMI LOG=|^\s*Attached GPUs\s+: ")
    _GPU = re.compile(rf"^\s*GPU ({ADDRESS})\s*$")
    _HEADING = re.compile(r"[A-Z][\w ./-]{2,50}")
    _HAS_A_UNIT = re.compile(r"temp|power limit|width|clocks/")
    _BARE_NUMBER = re.compile(r"-?[\d.]+")

    def __init__(self) -> None:
        self.gpus: list[Cells] = []
        self.attached: int | None = None
        self._heading = self._period = ""
        self._indented = self._ended = self._prefixed = self._titled = self._guessed = False
        self._undated: dict[str, str] = {}
        """The ECC counts with no heading, kept until a later line shows whether they are volatile or aggregate."""

    @property
    def is_empty(self) -> bool:
        """Whether nothing but headings was read. A heading alone may come from any program."""
        return not (self.gpus or self._titled)

    @classmethod
    def starts(cls, line: str) -> bool:
        """Returns whether output can start here: at the title, a heading, or a reading that only nvidia-smi prints."""
        if " : " not in line and line.rstrip().endswith(_HEADING_ENDS):
            return _without_prefix(line).strip() in _OPENING_HEADINGS
        if not ("NVSMI" in line or " : " in line or "GPU 0" in line):
            return False
        key, _, value = _without_prefix(line).partition(" : ")
        if key.lstrip().startswith("Pending  ") and "Yes" in value[:8]:
            return True
        key = key.strip().lower()[:80]
        is_reading = " " in key and (field_of(key) or field_of(f"volatile/{key}")) not in (None, "name", "address")
        return is_reading or bool(cls._FIRST.search(line) or cls._GPU.match(line))

    def feed(self, line: str) -> bool:
        if self._FIRST.search(line):
            if self.gpus or self.attached is not None:
                return False
            self._titled = True
        elif (bare := _without_prefix(line)) != line and (self._prefixed or self.starts(line)):
            line, self._prefixed = bare, True
        text = line.strip()
        if text.startswith("GPU 0") and (match := self._GPU.match(text)):
            if len(self.gpus) >= MAX_GPUS or any(gpu.address == match[1] for gpu in self.gpus):
                return False
            self.settle()
            self.gpus.append(Cells(len(self.gpus), match[1]))
            self._heading, self._period, self._ended = "", "", False
            return True
        key, colon, value = (part.strip() for part in f"{text} ".partition(" : "))
        if self._ended or len(self.gpus) > MAX_GPUS:
            return not self.starts(line) and len(self.gpus) < (self.attached or 0)
        if key == "Attached GPUs":
            self.attached = int(value) if value.isdecimal() and len(value) < 4 else None
        elif key == "Processes":
            self._ended = True
        elif colon:
            self._indented |= line.startswith("  ")
            self._read(key.strip("*_").lower()[:80], value)
        elif text == "--":  # grep has left lines out here.
            self._heading = self._period = ""
        elif text in _OPENING_HEADINGS or (
            (line.startswith("  ") or not self._indented) and self._HEADING.fullmatch(text)
        ):
            self._enter(text.lower())
        else:
            return not (text and self.is_empty)
        return True

    def settle(self, period: str = "") -> None:
        """Stores the ECC counts that had no heading. If nothing shows their period, they count as volatile."""
        for key, value in self._undated.items():
            name = f"{period or 'volatile'}/{key}"
            if field := field_of(name):
                self.gpus[-1].set(field, name, value)
            self._guessed |= not period and value not in ("0", "N/A")
        self._undated = {}

    def _enter(self, heading: str) -> None:
        # The volatile counts come first, then the aggregate ones, and then the repairs.
        if heading == "aggregate":
            self.settle("volatile")
        elif heading.startswith(("aggregate ", "retired pages")):
            self.settle("aggregate")
        self._heading = heading
        if heading not in ("single bit", "double bit"):
            self._period = _PERIODS.get(heading, "")

    def _read(self, key: str, value: str) -> None:
        if value.endswith(" us"):  # The counters of slowdowns have the same keys as the flags.
            return
        names = [f"{self._heading}/{key}", key, f"{self._period}/{key}", f"{self._period}/{self._heading}/{key}"]
        bare = match[1] if (match := _BEFORE_A_REMARK.match(value)) else value
        if key == "pending" and bare in ("Yes", "No") and self._heading != "retired pages":
            names = ["remapped rows/pending"]
        for name in names:
            # Bare "index", "count" and "name" are --query-gpu fields. Here they belong to a MIG slice or a process.
            if name not in ("index", "count", "name") and (field := field_of(name)):
                # A number without its unit may have lost digits too: a truncated threshold of 89 C reads as 8.
                cut = self._HAS_A_UNIT.search(name) and self._BARE_NUMBER.fullmatch(bare)
                self._cells_for(field, name).set(
                    field, name, value if field in _IDENTITY_FIELDS else "" if cut else bare
                )
                return
        if not self._period and (field := field_of(f"volatile/{key}")):
            self._read_undated(field, key, bare)
        elif self.gpus:
            self.gpus[-1].note_loss(value)

    def _read_undated(self, field: str, key: str, value: str) -> None:
        """Reads an ECC count with no heading. grep prints each GPU's count twice: first volatile, then aggregate."""
        name = f"volatile/{key}"
        if key in self._undated:
            self.gpus[-1].set(field, name, self._undated.pop(key))
            if field_of(f"aggregate/{key}"):
                self.gpus[-1].set("uncorrected_ever", f"aggregate/{key}", value)
        elif len(self._undated) < MAX_GPUS:
            self._cells_for(field, name)
            self._undated[key] = value

    def _cells_for(self, field: str, name: str) -> Cells:
        """Returns the GPU that a value belongs to. Without GPU headings, a repeated key starts the next GPU."""
        if not self.gpus or (self.gpus[-1].address is None and self.gpus[-1].has(field, name)):
            self.settle()
            self.gpus.append(Cells())
        return self.gpus[-1]

    def gaps(self) -> Iterator[str]:
        # With -d it prints chosen sections only, and then neither names nor processes.
        if not self._ended and any(cells.text("name") or cells.text("uuid") for cells in self.gpus):
            yield "it is truncated"
        if self.attached is None:
            yield "its start is missing"
        if self._guessed:
            yield "an ECC count has no heading, and is assumed to be volatile"
        yield from lost_lines(self.gpus)


def _without_prefix(line: str) -> str:
    is_plain = line.startswith("    ") and line.lstrip()[:1].isupper()
    match = None if is_plain else _UNKNOWN_PREFIX.match(line)
    return "    " + line[match.end() :] if match else line
