site_name: keras-ese
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - data.md
  - boxes.md
  - images.md
  - training.md
  - outputs.md
  - serving.md
  - retrieval.md
  - clusters.md
  - papers.md
  - pretraining.md
  - commands.md
  - api.md
  - architecture.md
  - results.md
  - limits.md
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
