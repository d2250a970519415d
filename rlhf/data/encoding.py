"""Text is Unicode or Windows-1252. Any other code page is refused, as detectors too often take one for another."""

import json
import re

import chardet

from classic.runtime.errors import UserError

# Those that Excel saves a CSV file in.
_CODE_PAGES = ["gb18030", "big5", "cp874", "cp932", "cp949", *(f"cp{number}" for number in range(1250, 1258))]
# A few accents fit several code pages about as well. Polish or Turkish fits Windows-1252 less than half as well.
_NEARLY_AS_LIKELY = 0.8


def encoding_of(sample: bytes) -> str:
    if (unicode := json.detect_encoding(sample)) != "utf-8" or _is_mostly_utf8(sample):
        return unicode
    # The English in a file would outweigh the words that tell code pages apart.
    telling = b" ".join(re.findall(rb"(?:[\0-\x7f]{0,24}[\x80-\xff])+[\0-\x7f]{0,24}", sample))
    guesses = chardet.detect_all(telling, ignore_threshold=True, include_encodings=_CODE_PAGES, compat_names=False)
    likely = [
        each["encoding"] for each in guesses if each["confidence"] >= _NEARLY_AS_LIKELY * guesses[0]["confidence"]
    ]
    if "cp1252" not in likely:
        raise UserError(f"which looks like {likely[0] or 'binary data'}, is not Unicode. Save it as UTF-8.")
    return "cp1252"


def _is_mostly_utf8(sample: bytes) -> bool:
    """Then a stray byte has to be an error, since a code page that explained it would garble all the rest."""
    valid = sample.decode(errors="ignore")
    return len(valid) - len(valid.encode("ascii", "ignore")) >= len(sample) - len(valid.encode())
