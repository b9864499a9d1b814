# The pages and their order come from docs/README.md, through the hooks.
site_name: Canter
site_dir: build/site
hooks: [docs/site/hooks.py]
watch: [README.md, CHANGELOG.md, examples]
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - navigation.tabs.sticky
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [docs/site/style.css]

plugins:
  - search:
      # Punctuation ends a word, so that `compute_gae(` and `Trainer.evaluate` are found. An underscore does not.
      separator: '[\s\-,:;!=\[\]{}()"`/*]+|\.(?!\d)|&[lg]t;'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as GitHub's.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
