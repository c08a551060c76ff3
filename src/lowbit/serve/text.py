"""An answer's text, as its tokens arrive."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]


def settled(text: str, markers: Sequence[str]) -> int:
    """How much of the text cannot be the start of a marker that is still to be completed."""
    first = len(text) - max(map(len, markers), default=1) + 1
    starts = (start for start in range(max(0, first), len(text)) if any(m.startswith(text[start:]) for m in markers))
    return next(starts, len(text))


class Text:
    """Never gives out part of a character, or of a stop string. Its pieces add up alike whenever they are taken."""

    def __init__(self, decode: Decode, context: list[int], stops: Sequence[str]) -> None:
        """A token's text can depend on the one before it, as a word's leading space does, and hence `context`."""
        self.has_stopped = False
        self._decode, self._stops = decode, stops
        self._context = context
        self._partial: list[int] = []  # tokens whose text is not yet whole
        self._fresh: list[int] = []
        self._text = ""

    def add(self, token: int) -> None:
        self._fresh.append(token)
        if self._stops:  # or else it can wait, and stay out of the way of the next step
            self._catch_up()

    def take(self, is_last: bool) -> str:
        self._catch_up()
        if is_last and not self.has_stopped:
            self._write(self._piece())
        cut = len(self._text) if is_last else settled(self._text, self._stops)
        taken, self._text = self._text[:cut], self._text[cut:]
        return taken

    def _catch_up(self) -> None:
        for token in self._fresh:
            self._partial.append(token)
            if (piece := self._piece()) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                self._context, self._partial = self._partial, []
                self._write(piece)
        self._fresh.clear()

    def _piece(self) -> str:
        return self._decode(self._context + self._partial)[len(self._decode(self._context)) :]

    def _write(self, piece: str) -> None:
        self._text += piece
        if places := [place for stop in self._stops if (place := self._text.find(stop)) >= 0]:
            self._text, self.has_stopped = self._text[: min(places)], True
