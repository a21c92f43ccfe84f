"""The host's side of ROCm's hostcall protocol, through which a failed assertion sends its message.

A wave pops a packet from the free stack, fills it, pushes it on the ready stack, raises an
interrupt and spins until the host has answered. The scheduler lets one wave do so at a time, so one
packet is enough.
"""

from __future__ import annotations

import numpy as np

from .errors import UnsupportedInstruction
from .memory import Buffer, GlobalMemory, Slot

# Positions in the buffer, in 64-bit words. The first six are what the kernel is given.
_HEADERS, _PAYLOADS, _DOORBELL, _FREE_STACK, _READY_STACK, _INDEX_MASK = range(6)
_SIGNAL = 8  # the doorbell: kind, value, pointer to the mailbox, event id
_MAILBOX = 12
_HEADER = 16  # next packet, mask of active lanes, service | control << 32
_PAYLOAD = 24  # eight words for each of 64 lanes: a descriptor, then data
_WORDS = _PAYLOAD + 64 * 8

_PRINTF_SERVICE = 2
_BEGIN, _END = 1, 2  # flags in a descriptor, whose bits 5 to 7 count the words of data


class Hostcall:
    """Collects the text that a kernel prints, as seen by the first active lane."""

    def __init__(self, memory: GlobalMemory) -> None:
        words = self._words = np.zeros(_WORDS, np.uint64)
        self.address = memory.place(Slot.HOSTCALL, Buffer("hostcall", words.view(np.uint8)))
        pointers = {_HEADERS: _HEADER, _PAYLOADS: _PAYLOAD, _DOORBELL: _SIGNAL}
        for source, target in (*pointers.items(), (_SIGNAL + 2, _MAILBOX)):
            words[source] = self.address + 8 * target
        words[_FREE_STACK] = 1  # a tag above an index of no bits: not null, and names packet 0
        self._unfinished = b""
        self.last_message = ""

    def serve(self) -> None:
        """Answers the packet that is ready, if there is one."""
        words = self._words
        if not words[_READY_STACK]:
            return
        lanes, service = int(words[_HEADER + 1]), int(words[_HEADER + 2]) & 0xFFFFFFFF
        if service != _PRINTF_SERVICE:
            raise UnsupportedInstruction(f"hostcall service {service} is not emulated")
        payloads = words[_PAYLOAD:].reshape(64, 8)
        payload = payloads[(lanes & -lanes).bit_length() - 1]
        descriptor = int(payload[0])
        data = payload[1 : 1 + (descriptor >> 5 & 7)].tobytes()
        self._unfinished = data if descriptor & _BEGIN else self._unfinished + data
        if descriptor & _END:
            # One word chooses the stream. The format string follows, and then its arguments.
            text = self._unfinished[8:].partition(b"\0")[0]
            self.last_message = text.decode(errors="replace").strip()
        payloads[:, 0] &= ~np.uint64(_BEGIN)
        words[_READY_STACK] = 0
        words[_HEADER + 2] = service  # clears the flag on which the wave spins
