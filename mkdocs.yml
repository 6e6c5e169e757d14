# The manual as a searchable site. `make docs` builds it, and `mkdocs serve` shows it.
site_name: Calibrant
site_description: Calibrate a classifier, and keep it calibrated in production.
site_dir: dist/manual
strict: true
use_directory_urls: false  # so that links work from disk too, though search needs a server
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # the system's fonts, so that nothing is fetched
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Use the dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Use the light theme}

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Tutorial: tutorial.md
  - Concepts and guarantees: concepts.md
  - Calibrate a model:
      - Python, scikit-learn and PyTorch: python.md
      - Prediction sets: prediction-sets.md
      - Costs and rare events: actions.md
      - Subgroups: subgroups.md
      - Grouped and weighted rows: groups-and-weights.md
      - Language models: language-models.md
      - Multi-label models: multilabel.md
      - Comparing methods: comparing.md
      - Running your model: your-model.md
  - Run in production:
      - Serving: serving.md
      - ONNX: onnx.md
      - Monitoring and recalibration: recalibration.md
      - Before labels arrive: before-labels.md
      - Biased or late labels: labels.md
      - Retraining: retraining.md
      - Schedules and alerts: unattended.md
      - Teams and replicas: operations.md
      - Upgrading: upgrading.md
  - Reference:
      - Calibration methods: calibrators.md
      - Algorithms: algorithms.md
      - Input files: input-files.md
      - Params and commands: params.md
      - Python API: api.md
      - File formats: formats.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Contributing: contributing.md
