"""Packs the running code as a wheel, for workers that have only Beam."""

import atexit
import importlib.util
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from wheel.wheelfile import WheelFile

from beam_jobs.job import OUR_PACKAGES

# These could change a row, so workers get the launcher's versions.
_PINNED = ("array-record", "duckdb", "fastokens", "gigatoken", "jinja2", "sentencepiece", "tiktoken", "tokenizers")
_FLOATING = (
    "ahocorasick-rs",
    "backports.zstd",
    "cramjam",
    "fsspec",
    "gcsfs",
    "google-crc32c",
    "isal",
    "msgspec",
    "orjson",
    "pydantic>=2.11",
    "pyyaml",
    "regex",
    "tqdm",
    "warcio",
    "xxhash",
)
_IF_INSTALLED = {
    "huggingface_hub": ["huggingface-hub"],
    "s3fs": ["s3fs"],
    "datasets": ["datasets"],
    "tensorflow_datasets": ["tensorflow-datasets", "importlib-resources"],
}


def worker_wheel() -> Path:
    """Returns a wheel of the code, be it a checkout or an installed package. It is deleted when this process exits."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    release = version("tokenmill")
    metadata = ["Metadata-Version: 2.1", "Name: tokenmill", f"Version: {release}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in _requirements()]
    code_root = Path(__file__).parents[2]
    path = folder / f"tokenmill-{release}-py3-none-any.whl"
    with WheelFile(path, "w") as wheel:
        for package in OUR_PACKAGES:
            for file in sorted((code_root / package).rglob("*.py")):
                wheel.write(str(file), str(file.relative_to(code_root)))
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(
            f"{wheel.dist_info_path}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
    return path


def _requirements() -> list[str]:
    """Returns only what workers import: neither JAX nor transformers."""
    requirements = [f"{name}=={version(name)}" for name in _PINNED]
    requirements += _FLOATING
    for module, extra in _IF_INSTALLED.items():
        if importlib.util.find_spec(module):
            requirements += extra
    return requirements
