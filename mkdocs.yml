# `make site` gathers the pages in their places of the repository, so one link works here and there.
site_name: ctx2lora
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false  # it would load from another host
plugins:
  - search
nav:
  - Start: README.md
  - Installing: docs/install.md
  - Run adapters:
      - docs/adapters.md
      - docs/own-models.md
      - docs/quantised.md
      - docs/engine.md
      - docs/serving.md
      - docs/plugins.md
      - docs/gpu.md
  - Make adapters:
      - docs/training.md
      - docs/documents.md
  - Place experts:
      - docs/traces.md
      - docs/placement.md
  - Benchmark:
      - docs/benchmarking.md
      - docs/benchmarks.md
  - Look up:
      - docs/api.md
      - docs/cli.md
      - docs/glossary.md
      - CHANGELOG.md
  - Change the code:
      - docs/architecture.md
      - docs/gpu-kernels.md
      - CONTRIBUTING.md
