site_name: jaxmem
theme:
  name: material
  font: false
hooks:
  - scripts/site_pages.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            filters: ["!^_"]
markdown_extensions:
  - pymdownx.superfences
validation:
  anchors: warn
nav:
  - index.md
  - A memory of your own: [memory.md, serving.md, files.md, export.md, memory-folder.md]
  - How it works: [architecture.md, models.md, agents.md, extraction.md, evidence.md, write-rules.md, own-rule.md, extending.md]
  - Training: [meta-gradients.md, rollout-gradient.md, training.md, grpo.md, credit.md, simulators.md]
  - Evaluation: [evaluation.md, benchmarks.md, judges.md, dialogues.md, results.md]
  - Probes: [probes.md, pruning.md]
  - Devices: [kernels.md, performance.md, scaling.md]
  - Reference: [settings.md, api.md, CHANGELOG.md, CONTRIBUTING.md]
