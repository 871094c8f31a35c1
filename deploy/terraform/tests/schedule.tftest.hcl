mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = {
      name   = "projects/my-project/serviceAccounts/account@my-project.iam.gserviceaccount.com"
      email  = "account@my-project.iam.gserviceaccount.com"
      member = "serviceAccount:account@my-project.iam.gserviceaccount.com"
    }
  }
}

variables {
  project    = "my-project"
  bucket     = "my-bucket"
  parameters = { recipe = "gs://my-bucket/config/web.yaml", append = "false" }
}

run "the_schedule_always_appends_under_one_name" {
  assert {
    condition     = jsondecode(base64decode(google_cloud_scheduler_job.append.http_target[0].body)).launchParameter.parameters.append == "true"
    error_message = "A scheduled run must append."
  }
  assert {
    condition     = google_cloud_scheduler_job.append.http_target[0].uri == "https://dataflow.googleapis.com/v1b3/projects/my-project/locations/us-central1/flexTemplates:launch"
    error_message = "The schedule must launch the template in the project's region."
  }
}

run "the_worker_replaces_only_datasets_and_scratch" {
  assert {
    condition     = alltrue([for grant in google_storage_bucket_iam_member.worker_writes : can(regex("objects/(datasets|dataflow)/", grant.condition[0].expression))])
    error_message = "Every write grant must be limited to a prefix."
  }
}

run "both_accounts_that_create_a_job_can_look_up_machine_types" {
  assert {
    condition     = alltrue([for account in ["worker", "scheduler"] : google_project_iam_member.machine_types[account].role == "roles/compute.viewer"])
    error_message = "Creating a Dataflow job needs compute.machineTypes.get."
  }
}

run "a_job_with_no_recipe_is_refused" {
  command = plan
  variables {
    parameters = {}
  }
  expect_failures = [var.parameters]
}

run "the_bucket_keeps_nothing_that_a_purge_deletes" {
  assert {
    condition     = google_storage_bucket.data.soft_delete_policy[0].retention_duration_seconds == 0
    error_message = "Soft delete must be off."
  }
}
