site_name: kfac_jax_port
theme:
  name: material
  font: false
nav:
  - Start here: index.md
  - From Adam to K-FAC: from-adam.md
  - Big tables and bags: tables.md
  - Choosing the rate: tuning.md
  - The method: method.md
  - Glossary: glossary.md
  - Layers and blocks: layers.md
  - The curvature operator: fisher.md
  - Sparse reductions: sparse.md
  - Matrix factorization: wals.md
  - Many devices: devices.md
  - Checkpoints: checkpoints.md
  - Benchmarks: benchmarks.md
  - Coming from another library: migrating.md
  - API: api.md
  - Architecture: architecture.md
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            members_order: source
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
