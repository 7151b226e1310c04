site_name: jaxgp
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages open from disk
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, CHANGELOG.md, jaxgp]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  navigation_depth: 2

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: false  # a member is public only if docs/api.md names it
            members_order: source
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}  # "x, y:" is one entry

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/error-bars.md
      - tutorials/pretrained.md
      - tutorials/architecture.md
      - tutorials/boundary-value.md
      - tutorials/table.md
  - Guides:
      - networks.md
      - methods.md
      - likelihoods.md
      - For scikit-learn: estimators.md
      - training.md
      - infinite-width.md
      - Sampled limits: sampled-limits.md
      - analysis.md
      - data.md
      - configs.md
      - saving.md
      - precision.md
      - extending.md
      - neural-tangents.md
  - Results:
      - uncertainty.md
      - papers.md
      - benchmarks.md
      - scale.md
  - Reference:
      - mathematics.md
      - api.md
      - architecture.md
      - CHANGELOG.md
