"""The header fields of an H.264 or H.265 Annex B packet that are needed to resume after a loss.

The syntax elements are named as in section 7.3 of ITU-T H.264.
"""

from typing import NamedTuple

START_CODE = b"\0\0\1"
H264, H265 = "h264", "hevc"
"""FFmpeg's decoder names."""
_H264_SLICE, _H264_IDR, _H264_SPS = 1, 5, 7
_H265_SPS_HEADER = b"\x42\x01"
_H265_FIRST_IRAP, _H265_FIRST_NON_SLICE = 16, 32
_PROFILES_WITHOUT_CHROMA_FORMAT = (66, 77, 88)
_SLICE_PREFIX_BYTES = 16


def split_nal_units(data: bytes) -> list[bytes]:
    return [unit for unit in data.split(START_CODE)[1:] if unit]


def detect_codec(units: list[bytes]) -> str | None:
    """Return the codec whose sequence parameter set is among `units`, if there is one."""
    for unit in units:
        if unit.startswith(_H265_SPS_HEADER):
            return H265
        if unit[0] & 0x1F == _H264_SPS:
            return H264
    return None


def find_first_slice(units: list[bytes], codec: str) -> bytes | None:
    if codec == H264:
        return next((unit for unit in units if unit[0] & 0x1F in (_H264_SLICE, _H264_IDR)), None)
    return next((unit for unit in units if unit[0] >> 1 < _H265_FIRST_NON_SLICE), None)


def is_key_frame(first_slice: bytes, codec: str) -> bool:
    if codec == H264:
        return first_slice[0] & 0x1F == _H264_IDR
    return first_slice[0] >> 1 >= _H265_FIRST_IRAP


def is_entry_point(data: bytes) -> bool:
    """Return whether a decoder can start at the packet `data`, which needs its parameter sets."""
    return detect_codec(split_nal_units(data)) is not None


class _BitReader:
    """Reads a NAL unit's payload. Raises ValueError at its end."""

    def __init__(self, unit: bytes) -> None:
        self._bits = "".join(f"{byte:08b}" for byte in unit[1:].replace(b"\0\0\3", b"\0\0"))
        self._offset = 0

    def read_bits(self, count: int) -> int:
        self._offset += count
        return int(self._bits[self._offset - count : self._offset], 2)

    def read_golomb(self) -> int:
        zero_count = self._bits.index("1", self._offset) - self._offset
        return self.read_bits(2 * zero_count + 1) - 1


class _FrameNumberSyntax(NamedTuple):
    skipped_bits: int
    bit_count: int


class FrameNumberCheck:
    """Detects a lost H.264 reference frame by a gap in `frame_num`, which FFmpeg conceals."""

    def __init__(self) -> None:
        self._syntax = _FrameNumberSyntax(0, 4)
        self._expected: int | None = None

    def update(self, units: list[bytes], first_slice: bytes) -> bool:
        """Return whether no reference frame is missing. Raise ValueError for a truncated header."""
        for unit in units:
            if unit[0] & 0x1F == _H264_SPS:
                self._syntax = _parse_frame_number_syntax(_BitReader(unit))
        header = _BitReader(first_slice[:_SLICE_PREFIX_BYTES])
        for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
            header.read_golomb()
        modulus = 2**self._syntax.bit_count
        frame_num = header.read_bits(sum(self._syntax)) % modulus
        is_consecutive: bool = frame_num == self._expected
        is_reference = first_slice[0] >> 5 != 0
        self._expected = (frame_num + 1) % modulus if is_reference else frame_num
        return is_consecutive


def _parse_frame_number_syntax(sps: _BitReader) -> _FrameNumberSyntax:
    profile_idc = sps.read_bits(24) >> 16
    sps.read_golomb()
    colour_plane_id_bits = 0
    if profile_idc not in _PROFILES_WITHOUT_CHROMA_FORMAT:
        is_444 = sps.read_golomb() == 3
        if is_444 and sps.read_bits(1):
            colour_plane_id_bits = 2
        for _ in ("bit_depth_luma_minus8", "bit_depth_chroma_minus8"):
            sps.read_golomb()
        has_scaling_matrix = sps.read_bits(2) & 1
        if has_scaling_matrix:
            for index in range(12 if is_444 else 8):
                if sps.read_bits(1):
                    _skip_scaling_list(sps, 16 if index < 6 else 64)
    return _FrameNumberSyntax(colour_plane_id_bits, min(sps.read_golomb(), 12) + 4)


def _skip_scaling_list(sps: _BitReader, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = sps.read_golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if scale == 0:
            return
