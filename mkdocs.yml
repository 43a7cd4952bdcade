site_name: kfac_jax_port
theme:
  name: material
  font: false
nav:
  - Start here: index.md
  - Guides:
      - Switch from Adam: from-adam.md
      - The rate: tuning.md
      - Train a recommender: recommender.md
      - Train on a stream: stream.md
      - Fine-tune: fine-tune.md
      - Scale out: scale-out.md
      - Factor a matrix: wals.md
      - Use the curvature: fisher.md
      - Save and resume: checkpoints.md
      - Serve and export: serving.md
  - Reference:
      - API: api.md
      - Layers and blocks: layers.md
      - The method: method.md
      - Benchmarks: benchmarks.md
      - Coming from another library: other-libraries.md
      - Glossary: glossary.md
      - Architecture: architecture.md
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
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
