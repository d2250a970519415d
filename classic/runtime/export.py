"""Put a new export in place of an earlier one, and touch nothing there that the user has added or edited."""

import zlib
from collections.abc import Callable
from pathlib import Path

from classic.runtime.config import read_record
from classic.runtime.files import scratch_for, sync_all, write_json
from classic.runtime.terminal import say

MANIFEST = "export.json"
_WEIGHTS = ".safetensors"


def write_export(run: Path, write: Callable[[Path], None]) -> None:
    """Nothing goes before its replacement is whole."""
    model, manifest = run / "model", run / MANIFEST
    earlier: dict[str, list[int]] = read_record(manifest) if manifest.exists() else {}
    with scratch_for(model) as scratch:
        write(scratch)
        sync_all(scratch)
        new = {str(file.relative_to(scratch)): [_checksum(file)] for file in scratch.rglob("*") if file.is_file()}
        # If this process is killed half way, the files of either export are known to be ours.
        write_json(manifest, earlier | {name: earlier.get(name, []) + sums for name, sums in new.items()})

        def is_ours(name: str) -> bool:
            return _checksum(model / name) in earlier.get(name, []) + new.get(name, [])

        for name in new:
            target = model / name
            if target.exists() and not is_ours(name):
                say(f"{target} may have been edited, so it is left as it is. The new one is {target}.new")
                target = model / f"{name}.new"
            target.parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(target)
        for file in list(model.glob(f"*{_WEIGHTS}*")):  # The number of shards may have changed.
            if file.name not in new and is_ours(file.name):
                file.unlink()
        write_json(manifest, dict(new))


def adopt_card(run: Path, card: str) -> None:
    """Format version 1 has no manifest, but its model card can be told from an edited one by making it again."""
    write_json(run / MANIFEST, {"README.md": [zlib.crc32(card.encode("utf-8", "replace"))]})


def _checksum(file: Path) -> int:
    """Weights are large, and replacing them is what an export is for, so they go by their name."""
    return 0 if file.suffix == _WEIGHTS else zlib.crc32(file.read_bytes())
