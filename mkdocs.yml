site_name: keras_compnet
theme: readthedocs
use_directory_urls: false
hooks: [docs/_site/hooks.py]
exclude_docs: _site/*.py
extra_css: [_site/style.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_site/docstrings.py]
            # Several arguments may share a line of a docstring.
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters: ["!^_", "!^mask_decoders$"]
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorials: [tutorial-crops.md, tutorial-layers.md, tutorial-own-layer.md, tutorial-frames.md, tutorial-detection.md]
  - How to:
      - train.md
      - data.md
      - backbones.md
      - more-data.md
      - fine-tune.md
      - layers.md
      - occluders.md
      - unknown-objects.md
      - awkward-crops.md
      - frames.md
      - Detect objects: detection.md
      - video.md
      - audit.md
      - audit-page.md
      - audit-detector.md
      - evaluation.md
      - monitoring.md
      - tuning.md
      - deployment.md
      - faq.md
  - Background: [method.md, method-training.md, method-frames.md, results.md, speed.md, glossary.md]
  - Reference:
      - reference/model.md
      - reference/layers.md
      - reference/data.md
      - reference/evaluation.md
      - reference/tools.md
      - settings.md
      - label-files.md
      - command-line.md
  - The project: [CHANGELOG.md, development.md]
