"""What a Dataflow job needs beyond its graph: machines that hold its inputs, and the running code as a wheel."""

import atexit
import shutil
import tempfile
from importlib.metadata import distributions, requires, version
from pathlib import Path

from apache_beam.options import pipeline_options
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from wheel.wheelfile import WheelFile

from beam_jobs.job import OUR_PACKAGES, Job
from shard_format import UsageError

# deploy/terraform has the same two. Each of 8 processes may need 4 GiB for the largest default block, and 2 GiB more
# for a zstd window or for deduplication. That leaves 16 GiB for the system, and the models and lists that they share.
_MACHINE = "n2-highmem-8"
# Each may unpack a member of an archive, beside the image and those models.
_DISK_GB = 200
EXTRAS = ("gcp", "s3", "tfds", "hf", "images")  # those of deploy/Dockerfile

# Workers get the package's own requirements, but for these. Beam is in their image.
_ONLY_FOR_THE_LAUNCHER = {"apache-beam", "grain", "jax", "packaging", "transformers", "wheel"}
# Only a job that curates or reads pages gets these.
_FOR_CURATION = {"fastwarc", "lxml", "py3langid", "resiliparse", "trafilatura", "w3lib"}
# These could change a row, so workers get the launcher's very versions.
_PINNED = {"array-record", "duckdb", "fastokens", "gigatoken", "jinja2", "sentencepiece", "tiktoken", "tokenizers"}
_PINNED |= {"numba", "pillow", *_FOR_CURATION}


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
    workers.disk_size_gb = workers.disk_size_gb or _DISK_GB
    if not workers.machine_type and not _leaves_the_machine_to_dataflow(options):
        workers.machine_type = _MACHINE
    setup = options.view_as(pipeline_options.SetupOptions)
    if not workers.sdk_container_image and not setup.setup_file:
        setup.extra_packages = [*(setup.extra_packages or []), str(worker_wheel(job))]


def _leaves_the_machine_to_dataflow(options: pipeline_options.PipelineOptions) -> bool:
    """With resource hints or Dataflow Prime, the service chooses it."""
    services = options.view_as(pipeline_options.GoogleCloudOptions).dataflow_service_options or ()
    experiments = options.view_as(pipeline_options.DebugOptions).experiments or ()
    hints = options.view_as(pipeline_options.StandardOptions).resource_hints
    return bool(hints) or "enable_prime" in (*services, *experiments)


def worker_wheel(job: Job | None = None) -> Path:
    """Returns a wheel of the code, be it a checkout or an installed package. It is deleted when this process exits."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    release = version("tokenmill")
    metadata = ["Metadata-Version: 2.1", "Name: tokenmill", f"Version: {release}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in _requirements(job)]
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


def _requirements(job: Job | None) -> list[str]:
    """Returns the package's own, with their bounds, and those of the extras that the launcher has."""
    wanted = {"lxml": "lxml"}  # which trafilatura brings
    for requirement in map(Requirement, requires("tokenmill") or ()):
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if marker is None or (_is_installed(name) and any(marker.evaluate({"extra": extra}) for extra in EXTRAS)):
            requirement.marker = None
            wanted[name] = str(requirement)
    may_curate = job is None or job.has_filters or job.may_read_pages  # with no job, it may be a repair
    names = wanted.keys() - _ONLY_FOR_THE_LAUNCHER - (set() if may_curate else _FOR_CURATION)
    return [f"{name}=={version(name)}" if name in _PINNED else wanted[name] for name in sorted(names)]


def _is_installed(name: str) -> bool:
    return any(distributions(name=name))
