site_name: nfopt
theme: readthedocs
strict: true
validation: {anchors: warn, omitted_files: warn}
nav:
  - Start:
      - Getting started: index.md
      - Coming from NFNets: nfnets.md
      - Coming from optax or PyTorch: migrating.md
      - Flax and Equinox: flax.md
      - Fine-tuning: fine-tuning.md
      - Tune small, train large: widths.md
      - Examples: examples.md
  - Set up an optimizer:
      - Choosing an optimizer: choosing.md
      - Optimizers: optimizers.md
      - Groups: groups.md
      - Reading the model: layouts.md
      - Configs: config.md
  - Train:
      - The train step: train-step.md
      - Devices: devices.md
      - Saving memory: memory.md
      - Checkpoints: checkpoints.md
      - Watching a run: watching.md
  - Look up:
      - Rules and schedules: rules.md
      - Wrappers: wrappers.md
      - Writing a rule: writing-a-rule.md
      - Performance: performance.md
      - Architecture: architecture.md
      - API reference: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # The optimizers' signatures are made at import.
            heading_level: 3
            show_root_heading: true
            show_source: false
            filters: ["!^_", "^__call__$"]
            show_bases: false
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
