"""`--block-urls`: drops the documents of listed sites and pages."""
