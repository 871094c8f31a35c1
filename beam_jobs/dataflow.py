"""What a Dataflow job needs beyond its graph: this package on the workers, and one busy thread for each core."""

import atexit
import importlib.util
import shutil
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    WorkerOptions,
)

from beam_jobs.job import Job
from shard_format import UsageError

_PACKAGES = ("beam_jobs", "reader", "shard_format", "tokenmill")
_PINNED = ("array-record", "fastokens", "gigatoken", "jinja2", "sentencepiece", "tiktoken", "tokenizers")
_FLOATING = ("backports.zstd", "fsspec", "gcsfs", "google-crc32c", "orjson", "pydantic>=2.11", "pyyaml", "tqdm")
_IF_INSTALLED = {"datasets": ["datasets"], "tensorflow_datasets": ["tensorflow-datasets", "importlib-resources"]}
_MACHINE = "n2-standard-8"  # 4 GiB a core, which holds the largest block


def configure(options: PipelineOptions, job: Job | None) -> None:
    """Sets only what the user, or the Flex Template's launcher, has not."""
    cloud, workers, setup = (options.view_as(kind) for kind in (GoogleCloudOptions, WorkerOptions, SetupOptions))
    paths = (job.root, *job.recipe.input) if job else ()
    if local := [path for path in paths if path.startswith("/")]:
        raise UsageError(f"Dataflow's workers cannot reach the local path {local[0]}. Use gs://.")
    # Dataflow starts a Python process for each core, and by default gives each 12 threads, all with a block.
    debug = options.view_as(DebugOptions)
    debug.number_of_worker_harness_threads = debug.number_of_worker_harness_threads or 1
    workers.machine_type = workers.machine_type or _MACHINE
    if job and not cloud.job_name:
        cloud.job_name = f"tokenmill-{job.run_id}"
    if not workers.sdk_container_image and not setup.setup_file:
        setup.extra_packages = [*(setup.extra_packages or []), str(worker_wheel())]


def worker_wheel() -> Path:
    """The running code as a wheel, whether it is a checkout or an installed package.

    It asks only for what workers import, with the launcher's versions of all that could change a row.
    """
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    release = version("tokenmill")
    needs = [f"{name}=={version(name)}" for name in _PINNED] + list(_FLOATING)
    for module, extra in _IF_INSTALLED.items():
        needs += extra if importlib.util.find_spec(module) else ()
    metadata = f"Metadata-Version: 2.1\nName: tokenmill\nVersion: {release}\n"
    about = f"tokenmill-{release}.dist-info"
    path = folder / f"tokenmill-{release}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        root = Path(__file__).parent.parent
        for file in sorted(f for package in _PACKAGES for f in (root / package).rglob("*.py")):
            wheel.write(file, file.relative_to(root))
        wheel.writestr(f"{about}/METADATA", metadata + "".join(f"Requires-Dist: {need}\n" for need in needs))
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "".join(f"{name},,\n" for name in [*wheel.namelist(), f"{about}/RECORD"]))
    return path
