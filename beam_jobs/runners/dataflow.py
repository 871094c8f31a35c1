"""What a Dataflow job needs beyond its graph: the running code as a wheel, and one busy thread for each process."""

import atexit
import importlib.util
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from apache_beam.options import pipeline_options
from wheel.wheelfile import WheelFile

from beam_jobs.job import OUR_PACKAGES, Job
from shard_format import UsageError

_MACHINE = "n2-standard-8"  # 4 GiB a core, which holds the largest block
# Workers get only what they import: neither JAX nor transformers.
# These could change a row, so workers get the launcher's versions.
_PINNED = ("array-record", "duckdb", "fastokens", "gigatoken", "jinja2", "sentencepiece", "tiktoken", "tokenizers")
# Likewise, for a job that curates or reads pages. They take 300 MB.
_FOR_CURATION = ("fastwarc", "lxml", "numba", "py3langid", "resiliparse", "trafilatura", "w3lib")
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


def configure(options: pipeline_options.PipelineOptions, job: Job | None) -> None:
    """Sets the options that the user, or the Flex Template's launcher, has not."""
    if job:
        for path in (job.root, *job.recipe.image_root, *(path for path, _ in job.recipe.inputs())):
            if path.startswith("/"):
                raise UsageError(f"Dataflow's workers cannot reach the local path {path}. Use gs://.")
        cloud = options.view_as(pipeline_options.GoogleCloudOptions)
        cloud.job_name = cloud.job_name or f"tokenmill-{job.run_id}"
    # Dataflow starts a Python process for each core, and by default gives each 12 threads, all with a block.
    debug = options.view_as(pipeline_options.DebugOptions)
    debug.number_of_worker_harness_threads = debug.number_of_worker_harness_threads or 1
    workers = options.view_as(pipeline_options.WorkerOptions)
    workers.machine_type = workers.machine_type or _MACHINE
    setup = options.view_as(pipeline_options.SetupOptions)
    if not workers.sdk_container_image and not setup.setup_file:
        setup.extra_packages = [*(setup.extra_packages or []), str(worker_wheel(job))]


def worker_wheel(job: Job | None = None) -> Path:
    """Returns a wheel of the code, be it a checkout or an installed package. It is deleted when this process exits."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    release = version("tokenmill")
    may_curate = job is None or job.has_filters or job.may_read_pages  # with no job, it may be a repair
    pinned = (*_PINNED, *(_FOR_CURATION if may_curate else ()))
    requirements = [*(f"{name}=={version(name)}" for name in pinned), *_FLOATING]
    if job is None or job.layout.images:  # its version decides which images can be read
        requirements += [f"pillow=={version('pillow')}"] if importlib.util.find_spec("PIL") else []
    for module, extra in _IF_INSTALLED.items():
        if importlib.util.find_spec(module):
            requirements += extra
    metadata = ["Metadata-Version: 2.1", "Name: tokenmill", f"Version: {release}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    code_root = Path(__file__).parents[2]
    path = folder / f"tokenmill-{release}-py3-none-any.whl"
    with WheelFile(path, "w") as wheel:
        for package in OUR_PACKAGES:
            for file in sorted(file for pattern in ("*.py", "*.tsv") for file in (code_root / package).rglob(pattern)):
                wheel.write(str(file), str(file.relative_to(code_root)))
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(
            f"{wheel.dist_info_path}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
    return path
