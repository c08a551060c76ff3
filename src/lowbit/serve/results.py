"""A file of prompts, and the file of results that lets a run carry on after a kill."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock, Timeout

ROW_START = b'{"line": '


class Line(NamedTuple):
    number: int
    data: bytes

    @property
    def label(self) -> dict[str, Any]:
        """What ties a result to this line."""
        return {"line": self.number, "digest": sha256(self.data).hexdigest()[:16]}


def read_lines(path: Path) -> list[Line]:
    """Bytes that are not UTF-8 are kept, to be reported with their line."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        stripped = enumerate(map(str.strip, file), 1)
        return [Line(number, text.encode(errors="surrogateescape")) for number, text in stripped if text]


@contextmanager
def results(path: Path, lines: list[Line]) -> Iterator[tuple[list[Line], Callable[[dict[str, Any]], None]]]:
    """Gives the lines that have no answer yet, and a function that appends a row. It leaves the rows in order."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"{path} must be an ordinary file in a folder that exists.")
    path = path.resolve()
    try:
        held = FileLock(lock := Path(f"{path}.lock"), timeout=0).acquire()
    except Timeout:
        raise ValueError(f"Another run is writing {path}.") from None
    with held:
        try:
            path.touch()
            done = _tidy(path, lines, keeps_errors=False)
            with path.open("ab") as file:
                yield [line for line in lines if line.number not in done], lambda row: _append(file, row)
            _tidy(path, lines, keeps_errors=True)
        finally:
            lock.unlink(missing_ok=True)


def _append(file: BinaryIO, row: dict[str, Any]) -> None:
    file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
    file.flush()


def _tidy(path: Path, lines: list[Line], keeps_errors: bool) -> set[int]:
    """Replace the file, in one step, with its whole rows in order. Returns their line numbers."""
    by_number, places, place = {line.number: line for line in lines}, {}, 0
    with path.open("rb") as old:
        for number, data in enumerate(old, 1):
            try:
                row = json.loads(data)
                label, has_failed = {"line": int(row["line"]), "digest": row["digest"]}, "error" in row
            except (ValueError, KeyError, TypeError):
                is_cut_short = not data.endswith(b"\n") and ROW_START.startswith(data[: len(ROW_START)])
                if data.strip() and not is_cut_short:
                    raise ValueError(
                        f"Line {number} of {path} is no result of lowbit batch. Name a new file."
                    ) from None
            else:
                if not has_failed and label != by_number.get(label["line"], Line(0, b"")).label:
                    raise ValueError(f"{path} answers another input: line {row['line']} differs. Name a new file.")
                if keeps_errors or not has_failed:
                    places[label["line"]] = place
            place += len(data)
        with Path(f"{path}.new").open("wb") as new:
            for number in sorted(places):
                old.seek(places[number])
                new.write(old.readline().rstrip() + b"\n")
            new.flush()
            os.fsync(new.fileno())
    os.chmod(new.name, path.stat().st_mode)
    os.replace(new.name, path)
    return set(places)
