site_name: worldprobe
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/repository_files.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # Anchors are then the same as where the repository is browsed.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            separate_signature: true
            filters: ["!^_"]

nav:
  - Start: index.md
  - choosing.md
  - Tutorials:
      - From your network to its verdicts: tutorial-examine.md
      - From your table to a verdict: tutorial-table.md
      - From capture to steering: tutorial-python.md
      - gallery.md
  - How-to guides:
      - examine.md
      - prompts.md
      - modules.md
      - policies.md
      - table.md
      - saved-probes.md
      - reports.md
      - capture.md
      - interventions.md
      - encoders.md
      - pictures.md
      - encoder-decoders.md
      - spatial.md
      - relations.md
      - dreamer.md
      - agent.md
      - dark-room.md
      - environments.md
      - devices.md
      - sweeps.md
      - troubleshooting.md
  - Writing a study:
      - studies.md
      - study-experiments.md
      - study-subjects.md
      - api-studies.md
  - Explanations:
      - claims.md
      - controls.md
      - verdicts.md
      - geometry.md
      - dynamics.md
      - results.md
      - alternatives.md
  - Reference:
      - reference.md
      - api.md
      - probes.md
      - formats.md
      - benchmarks.md
      - glossary.md
      - development.md
