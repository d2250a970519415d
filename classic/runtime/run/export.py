"""Put a new export in place of an earlier one, and touch nothing there that the user has added or edited."""

import zlib
from collections.abc import Callable
from pathlib import Path

from classic.runtime.config import read_record
from classic.runtime.logging.terminal import say
from classic.runtime.system.files import checksum, scratch_for, sync_all, write_json

MANIFEST = "export.json"
_WEIGHTS = ".safetensors"
_VERSION_1_WEIGHTS = ("model*.safetensors", "policy.safetensors", "values.safetensors")


def write_export(run: Path, write: Callable[[Path], None]) -> None:
    """Nothing goes before its replacement is whole."""
    model, manifest = run / "model", run / MANIFEST
    earlier: dict[str, list[int]] = read_record(manifest) if manifest.exists() else {}
    with scratch_for(model) as scratch:
        write(scratch)
        sync_all(scratch)
        new = {str(file.relative_to(scratch)): [checksum(file)] for file in scratch.rglob("*") if file.is_file()}
        # If this process is killed half way, the files of either export are known to be ours.
        write_json(manifest, earlier | {name: earlier.get(name, []) + sums for name, sums in new.items()})

        def is_ours(name: str) -> bool:
            return checksum(model / name) in earlier.get(name, []) + new.get(name, [])

        edited = {name for name in new if (model / name).exists() and not is_ours(name)}
        if any(name.endswith(_WEIGHTS) for name in edited):  # Our other files may not fit the user's weights.
            edited = set(new)
        for name, checksums in list(new.items()):
            target = name
            while (model / target).exists() and (target in edited or not is_ours(target)):
                target += ".new"
            if target != name:
                say(f"{model / name} may have been edited, so it is left as it is. The new one is {target}.")
                new[target] = checksums
            (model / target).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(model / target)
        for file in list(model.glob(f"*{_WEIGHTS}*")):  # The number of shards may have changed.
            if file.name not in new and is_ours(file.name):
                file.unlink()
        write_json(manifest, dict(new))


def adopt(run: Path, card: str) -> None:
    """Format version 1 has no manifest. Its weights are taken to be ours, and its card if it is as we would make it."""
    weights = {file.name: [checksum(file)] for name in _VERSION_1_WEIGHTS for file in run.glob(f"model/{name}")}
    write_json(run / MANIFEST, weights | {"README.md": [zlib.crc32(card.encode("utf-8", "replace"))]})
