#!/usr/bin/env bash
# Builds and pushes the image, and writes the Flex Template that names it.
set -euo pipefail
if [ $# -ne 2 ]; then
  echo "usage: $0 IMAGE TEMPLATE   (the Terraform outputs of those names)" >&2
  exit 2
fi
image=$1 template=$2
cd "$(dirname "$0")/.."

gcloud auth configure-docker "${image%%/*}" --quiet
docker build --platform linux/amd64 --file deploy/Dockerfile --tag "$image" .
docker push "$image"
gcloud dataflow flex-template build "$template" --image "$image" --sdk-language PYTHON --metadata-file deploy/metadata.json
