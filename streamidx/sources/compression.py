"""Decompression of concatenated gzip, bzip2, xz and zstd streams, and the memory that their windows take.

The libraries' file classes stop silently at a later stream that is padded or corrupt, or refuse legal padding. So their
incremental decompressors are used, one for each stream.
"""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Callable
from typing import Any

from streamidx.lazy import import_lazily
from streamidx.options import MB

igzip_lib = import_lazily("isal.igzip_lib")
zstd = import_lazily("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

# Compressed bytes per read. The unconsumed input is copied after each stream, so more would be slower.
INPUT_BYTES = 128 << 10
# An xz stream header and the longest block header. A zstd frame header is shorter.
HEADER_BYTES = 12 + 1024
# The largest window of zstd -19 and of xz's default preset. The memory reserved for libraries covers it.
DEFAULT_WINDOW_BYTES = 8 * MB
_LZMA2_FILTER = re.compile(rb"\x21\x01([\0-\x28])\0*\Z")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_MAGIC = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")


def _make_zstd_decompressor() -> Any:
    parameter = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={parameter: parameter.bounds()[1]})


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstd": _make_zstd_decompressor,
}


class DecompressedStream(io.RawIOBase):
    """The content of every stream in `raw`. Corrupt data raises OSError, and truncated data EOFError."""

    def __init__(self, raw: Any, compression: str) -> None:
        self._raw, self._compression = raw, compression
        self._decompressor: Any = None
        self._input = b""
        self._output_bytes = 0  # of the current stream
        self.window_bytes = 0  # as the current stream's header declares

    @property
    def resident_bytes(self) -> int:
        """A window's pages become resident only as output is written to them."""
        return min(self.window_bytes, self._output_bytes)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        output = b""
        while len(buffer) and not output:
            if (self._decompressor is None or self._decompressor.eof) and not self._start_stream():
                return 0
            data, self._input = self._input, b""
            if not data and self._decompressor.needs_input and not (data := self._raw.read(INPUT_BYTES)):
                raise EOFError("the compressed data is truncated")
            try:
                output = self._decompressor.decompress(data, len(buffer))
            except (igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError) as error:
                raise OSError(str(error)) from error
            if self._decompressor.eof:
                self._input = self._decompressor.unused_data
        buffer[: len(output)] = output
        self._output_bytes += len(output)
        return len(output)

    def close(self) -> None:
        self._decompressor = None
        super().close()

    def _start_stream(self) -> bool:
        """Skip the zero padding after the previous stream. Return False at the end of the file."""
        padding = b"\0" if self._decompressor and self._compression != "zstd" else b""
        self._input = self._input.lstrip(padding)
        while len(self._input) < HEADER_BYTES and (data := self._raw.read(INPUT_BYTES)):
            self._input = (self._input + data).lstrip(padding)
        if not self._input:
            return False
        self._decompressor, self._output_bytes = _DECOMPRESSORS[self._compression](), 0
        self.window_bytes = parse_window_bytes(self._input[:HEADER_BYTES], self._compression)
        return True


def open_decompressed(raw: Any, compression: str | None) -> Any:
    return raw if compression is None else DecompressedStream(raw, compression)


def parse_window_bytes(header: bytes, compression: str) -> int:
    """Return the window size that a stream's `header` declares, or 0 if the codec's window is always small."""
    if compression == "xz" and len(header) > 12:
        # The last filter of the first block header is LZMA2, whose property byte encodes the dictionary size.
        match = _LZMA2_FILTER.search(header[12 : 12 + 4 * header[12]])
        return (2 | match[1][0] & 1) << (match[1][0] // 2 + 11) if match else 0
    if compression == "zstd":
        while _ZSTD_SKIPPABLE_MAGIC.match(header):
            header = header[8 + int.from_bytes(header[4:8], "little") :]
        if header.startswith(_ZSTD_MAGIC) and len(header) > 5:
            if not header[4] & 0x20:
                return (8 + (header[5] & 7)) << (7 + (header[5] >> 3))
            # The window of a single-segment frame is its content size (RFC 8878, section 3.1.1.1).
            start = 5 + (0, 1, 2, 4)[header[4] & 3]
            return int.from_bytes(header[start : start + (1 << (header[4] >> 6))], "little")
    return 0
