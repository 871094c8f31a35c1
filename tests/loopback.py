"""Google's and AWS's clients look for a metadata server, and the hub's report their use. These variables stop that.

They must be set before any client is imported.
"""

STAY_ON_LOOPBACK = {
    **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), "127.0.0.1:9"),
    "NO_GCE_CHECK": "true",
    "FSSPEC_GS": '{"token":"anon"}',
    "FSSPEC_GCS": '{"token":"anon"}',
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "CLOUD_STORAGE_EMULATOR_ENDPOINT": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
