"""What corral_native.output must do, written for clarity: whole strings and no bounds."""

import codecs
import re

CONTROL = r"\x00-\x1f\x7f-\x9f"
# Also matches a sequence that is cut short, by a character that cannot be in it or by the end.
ESCAPE = re.compile(rf"\x1b(?:\[[ -?]*[@-~]?|[\]PX^_][^{CONTROL}]*|[ -/]*[0-~]?)")


def head(data, limit):
    return data[:limit].decode(errors="ignore")


def tail(data, limit):
    return data[max(0, len(data) - limit) :].decode(errors="ignore")


def tokens(count):
    return -(-count // 4)


class Model:
    def __init__(self, *, path, ring_bytes, spill_bytes, keep_bytes, line_bytes, escape_length):
        self.path = path
        self.ring_bytes = ring_bytes
        self.spill_bytes = spill_bytes if path else 0
        self.keep_bytes = keep_bytes
        self.line_bytes = line_bytes
        self.escape_length = escape_length
        self.raw = b""
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.open_escape = ""
        self.lines = ""
        self.line = ""
        self.line_end = None  # Once the cursor has gone back: what a newline would add.
        self.truncated = False

    def feed(self, data):
        self.raw += data
        text = self.decoder.decode(data)
        # Python's incremental decoder holds the start of a surrogate, though nothing can mend it.
        if re.fullmatch(rb"\xed[\xa0-\xbf]", self.decoder.getstate()[0]):
            text += self.decoder.decode(b"", final=True)
        self._interpret(text)

    def finish(self):
        self._interpret(self.decoder.decode(b"", final=True))

    def _interpret(self, text):
        text, self.open_escape = self.open_escape + text, ""
        at = 0
        while at < len(text):
            match = ESCAPE.match(text, at, at + 1 + self.escape_length)
            token = match[0] if match else text[at]
            at += len(token)
            if re.fullmatch(r"\x1b\[0*1?G", token):
                self.line_end = self.line_end or "\n"
            elif re.fullmatch(r"\x1b\[0*2K", token):
                self._erase()
            elif re.fullmatch(r"\x1b\[0*K", token):
                if self.line_end:
                    self._erase()
            elif not match:
                self._character(token)
            elif at == len(text):
                self.open_escape = token

    def _editable(self):
        return len(self.line.encode()) <= self.line_bytes

    def _erase(self):
        if self._editable():
            self.line = ""

    def _end_line(self, ending):
        self.lines += self.line + ending
        self.line = ""

    def _character(self, character):
        if character == "\r":
            self.line_end = "\r\n"
        elif character == "\n":
            self._end_line(self.line_end or "\n")
            self.line_end = None
        elif character == "\b":
            if not self.line_end and self._editable():
                self.line = self.line[:-1]
        elif character == "\t" or not re.match(f"[{CONTROL}]", character):
            if self.line_end:
                self._erase()
                if self.line:
                    self._end_line("\n")
            self.line += character
            self.line_end = None

    def peek(self):
        return tail((self.lines + self.line).encode(), min(16384, self.keep_bytes))

    def take(self, max_tokens):
        data = (self.lines + self.line).encode()
        self.lines = self.line = ""
        keep = self.keep_bytes
        budget = 2 * keep if max_tokens is None else min(4 * max_tokens, 2 * keep)
        if len(data) <= budget:
            return data.decode(), tokens(len(data)), 0

        self.truncated = True
        notice = f"Warning: truncated output (original token count: {tokens(len(data))})"
        buffered = len(data)
        if len(data) > 2 * keep:
            kept = len((head(data, keep) + tail(data, keep)).encode())
            marker = f"\n... {len(data) - kept} bytes omitted ...\n"
            notice += marker
            buffered = kept + len(marker)
        else:
            lines = len(data.removesuffix(b"\n").split(b"\n"))
            notice += f"\nTotal output lines: {lines}\n"
        if budget < 2 * keep:
            marker = f"…{tokens(buffered - budget)} tokens truncated…"
        if self.spill_bytes >= len(self.raw):
            notice += f"Full output: {self.path}\n"
        elif self.spill_bytes:
            notice += f"First {self.spill_bytes} bytes of output: {self.path}\n"
        start, end = head(data, budget // 2), tail(data, budget // 2)
        omitted = len(data) - len((start + end).encode())
        return f"{notice}\n{start}{marker}{end}", tokens(len(data)), omitted

    def read(self, offset, max_bytes):
        offset = min(offset, len(self.raw))
        gap = range(self.spill_bytes, len(self.raw) - self.ring_bytes)
        if offset in gap:
            offset = gap.stop
        elif gap and offset < gap.start:
            max_bytes = min(max_bytes, gap.start - offset)
        return offset, self.raw[offset : offset + max_bytes]
