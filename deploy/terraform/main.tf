terraform {
  required_version = ">= 1.8"
  required_providers {
    google = {
      source  = "hashicorp/google"
      version = ">= 5.22"
    }
  }
}

provider "google" {
  project = var.project
  region  = var.region
}

resource "google_project_service" "apis" {
  for_each           = toset(["artifactregistry", "cloudscheduler", "compute", "dataflow", "iam", "storage"])
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

resource "google_storage_bucket" "data" {
  name                        = var.bucket
  location                    = var.region
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"

  # By default a deleted object can be restored for a week, and so could a purged shard.
  soft_delete_policy {
    retention_duration_seconds = 0
  }

  lifecycle_rule {
    condition {
      age            = 14
      matches_prefix = ["dataflow/"]
    }
    action {
      type = "Delete"
    }
  }
  depends_on = [google_project_service.apis]
}

resource "google_artifact_registry_repository" "images" {
  repository_id = "tokenmill"
  location      = var.region
  format        = "DOCKER"
  depends_on    = [google_project_service.apis]
}

locals {
  image    = "${var.region}-docker.pkg.dev/${var.project}/${google_artifact_registry_repository.images.repository_id}/tokenmill:${var.image_tag}"
  template = "gs://${google_storage_bucket.data.name}/templates/tokenmill-${var.image_tag}.json"
}

output "image" {
  value = local.image
}

output "template" {
  value = local.template
}
