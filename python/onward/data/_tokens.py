"""Tokenizes rows and long texts. The ids go to temporary files, so memory stays flat."""

import json
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from onward.data._files import DataError, Source

# The tokenizer's own results are far larger than their ids, so it gets this much at a time.
ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 1024, 1 << 16
CONTEXT = 256  # This many characters or tokens from a cut, the cut rarely changes a token.
LONGEST_WORD = 1 << 20
ID_BYTES = 4
# Beside a tokenizer.json, transformers keeps these. A later one overrules an earlier one.
SETTINGS = ("config.json", "special_tokens_map.json", "tokenizer_config.json")
# These classes of transformers pad on the left by default, and it saves no setting that says so.
PADS_LEFT = re.compile(r"(code_?)?llama|cohere|ergo|gemma|siglip2|xlnet", re.IGNORECASE)


def tokenizer_files(path: Path) -> list[Path]:
    """The tokenizer.json that `path` is or holds, and then the files of its settings."""
    file = path / "tokenizer.json" if path.is_dir() else path
    beside = map(file.with_name, SETTINGS if file.name == "tokenizer.json" else ())
    return [file, *filter(Path.is_file, beside)]


class Tokenizer:
    """A tokenizer that neither pads nor cuts, and how its files say that it should."""

    def __init__(self, path: Path) -> None:
        import tokenizers

        if not hasattr(getattr(tokenizers, "Tokenizer", None), "encode_batch"):
            raise ImportError("this needs version 0 of 'tokenizers'")
        file, *others = tokenizer_files(path)
        settings: dict[str, Any] = {}
        try:
            self.inner = tokenizers.Tokenizer.from_file(str(file))
            for file in others:
                found = json.loads(file.read_bytes())
                settings |= {key: value for key, value in found.items() if value is not None}
        except Exception as error:  # tokenizers raises nothing narrower.
            raise OSError(
                f"cannot read {str(file)!r} as a tokenizer.json or its settings: {error}"
            ) from None
        padding, truncation = self.inner.padding or {}, self.inner.truncation or {}
        family = str(settings.get("tokenizer_class", settings.get("model_type")))
        usual_side = "left" if PADS_LEFT.match(family) else "right"
        self.padding_side = settings.get("padding_side", padding.get("direction", usual_side))
        self.truncation_side = settings.get("truncation_side", truncation.get("direction", "right"))
        self.is_unigram = isinstance(self.inner.model, tokenizers.models.Unigram)
        self.pad_type = padding.get("pad_type_id", 0)
        candidates = (
            self._id(settings.get("pad_token")),
            padding.get("pad_id"),
            settings.get("pad_token_id"),
            *map(self._id, ("[PAD]", "<pad>", settings.get("eos_token"), "<|endoftext|>", "</s>")),
        )
        self.pad_id = next((id_ for id_ in candidates if isinstance(id_, int) and id_ >= 0), 0)
        self.inner.no_padding()
        self.inner.no_truncation()

    def _id(self, token: str | dict[str, str] | None) -> int | None:
        name = token.get("content") if isinstance(token, dict) else token
        return self.inner.token_to_id(name) if name else None


# ---- Rows


class TokenizedRows:
    """Holds rows end to end in `spill`, each token as its id and its type, and pads on request."""

    def __init__(self, tokenizer: Tokenizer, length: int, spill: IO[bytes]) -> None:
        self._tokenizer, self._length, self._spill = tokenizer, length, spill
        self._starts = array("q", [0])
        self.width = 0

    def __len__(self) -> int:
        return len(self._starts) - 1

    def extend(self, rows: Iterable[list[str]]) -> None:
        """Each row is one text, or a pair."""
        batch: list[Any] = []
        size = 0
        for texts in rows:
            if self._length <= self._tokenizer.inner.num_special_tokens_to_add(len(texts) > 1):
                raise DataError(
                    f"--length {self._length} leaves no room beside the tokenizer's own tokens"
                )
            batch.append(tuple(texts) if len(texts) > 1 else self._shortened(texts[0]))
            size += sum(map(len, texts))
            if len(batch) == ROWS_AT_ONCE or size > 4 * CHARACTERS_AT_ONCE:
                self._encode(batch)
                batch, size = [], 0
        self._encode(batch)
        self._spill.flush()

    def _shortened(self, text: str) -> str:
        """An end of a very long text that has many more tokens than will be kept."""
        size = CHARACTERS_AT_ONCE
        while size < len(text):
            end = text[-size:] if self._tokenizer.truncation_side == "left" else text[:size]
            if len(self._tokenizer.inner.encode(end)) > self._length + CONTEXT:
                return end
            size *= 4
        return text

    def _encode(self, batch: list[Any]) -> None:
        inner = self._tokenizer.inner
        inner.enable_truncation(self._length, direction=self._tokenizer.truncation_side)
        ids, types = array("i"), array("i")
        for tokens in inner.encode_batch(batch):
            ids.extend(tokens.ids)
            types.extend(tokens.type_ids)
            self._starts.append(self._starts[-1] + len(tokens))
            self.width = max(self.width, len(tokens))
        inner.no_truncation()
        self._spill.write(np.stack([ids, types], 1).tobytes())

    def _bounds(self, rows: Any) -> tuple[Any, Any]:  # noqa: ANN401
        starts = np.frombuffer(self._starts, np.int64)
        return starts[rows], starts[rows + 1] - starts[rows]

    def mask(self, rows: Any) -> Any:  # noqa: ANN401
        is_real = np.arange(self.width) < self._bounds(rows)[1][:, None]
        return is_real[:, ::-1] if self._tokenizer.padding_side == "left" else is_real

    def ids(self, rows: Any) -> Any:  # noqa: ANN401
        return self._padded(rows, 0, self._tokenizer.pad_id)

    def types(self, rows: Any) -> Any:  # noqa: ANN401
        return self._padded(rows, 1, self._tokenizer.pad_type)

    def _padded(self, rows: Any, field: int, filler: int) -> Any:  # noqa: ANN401
        # A mapped file would count as the process's memory.
        file = self._spill.fileno()
        starts, sizes = ((2 * ID_BYTES * x).tolist() for x in self._bounds(rows))
        tokens = b"".join(os.pread(file, *x) for x in zip(sizes, starts, strict=True))
        matrix = np.full((len(rows), self.width), filler, np.int32)
        matrix[self.mask(rows)] = np.frombuffer(tokens, np.int32)[field::2]
        return matrix


# ---- A text


class _Window(NamedTuple):
    """The tokens of a stretch of text, with the character at which each starts, and its word."""

    ids: Any
    starts: Any
    words: Any

    def between(self, start: int, end: float) -> "_Window":
        is_inside = (start <= self.starts) & (self.starts < end)
        return _Window(*(field[is_inside] for field in self))


def _tokenize_in_windows(tokenizer: Tokenizer, read: Callable[[int], str]) -> Iterator[Any]:
    """The ids that the whole text would get. A tokenizer may treat the ends of its input in any
    way, so windows overlap, and two are joined only where both give the same tokens."""

    def encode(text: str, start: int) -> _Window:
        tokens = tokenizer.inner.encode(text, add_special_tokens=False)
        starts = np.array([offset for offset, _ in tokens.offsets], np.int64)
        return _Window(np.array(tokens.ids, np.int32), start + starts, np.array(tokens.word_ids))

    text, start, done = read(CHARACTERS_AT_ONCE), 0, 0
    window = encode(text, start)
    while more := read(max(CHARACTERS_AT_ONCE, len(text) // 2)):
        overlap = text[-3 * CONTEXT :]
        next_start = start + len(text) - len(overlap)
        following = encode(overlap + more, next_start)
        seam = next_start + CONTEXT
        ours, theirs = (x.between(seam, seam + CONTEXT) for x in (window, following))
        agree = np.array_equal(ours.ids, theirs.ids) and np.array_equal(ours.starts, theirs.starts)
        # Unigram settles ties over a whole word, so it is joined between words if it can be.
        in_words = tokenizer.is_unigram and len(text) < LONGEST_WORD
        if agree and len(np.unique(ours.words if in_words else ours.starts)) > 1:
            yield window.between(done, seam).ids
            text, start, done, window = overlap + more, next_start, seam, following
        else:
            text += more
            window = encode(text, start)
    yield window.between(done, np.inf).ids


class TokenizedText:
    """Holds a text's ids in `spill`."""

    def __init__(self, tokenizer: Tokenizer, source: Source, spill: IO[bytes]) -> None:
        self._spill, line = spill, 1

        def read(count: int) -> str:
            nonlocal line
            text = file.read(count)
            source.check_text(text, line)
            line += text.count("\n")
            return text

        source.head()  # It refuses a file that is no text at all.
        with source.open_text() as file:
            for ids in _tokenize_in_windows(tokenizer, read):
                spill.write(ids.tobytes())
        spill.flush()

    def __len__(self) -> int:
        return self._spill.tell() // ID_BYTES

    def ids(self, span: range) -> Any:  # noqa: ANN401
        tokens = os.pread(self._spill.fileno(), ID_BYTES * len(span), ID_BYTES * span.start)
        return np.frombuffer(tokens, np.int32)
