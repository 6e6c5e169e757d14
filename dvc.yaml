# The stage graph. Settings are in params.yaml.
stages:
  fingerprint:
    cmd: python -m stages.fingerprint build/code
    always_changed: true  # DVC cannot see the library behind a stage
    outs:
      - build/code

  extract:
    cmd: python -m stages.extract build/rows.parquet .calibrant/extract
    deps:
      - stages/extract.py
      - build/code/extract
      - ${data.path}
    params: [data, model]
    outs:
      - build/rows.parquet

  split:
    cmd: python -m stages.split build/rows.parquet build/split
    deps: [stages/split.py, build/code/split, build/rows.parquet]
    params: [seed, split]
    outs:
      - build/split

  cluster:
    cmd: python -m stages.cluster build/split/fit.parquet build/clusters
    deps: [stages/cluster.py, build/code/cluster, build/split/fit.parquet]
    params: [seed, cluster, fit.max_rows]
    outs:
      - build/clusters

  fit:
    foreach: ${fit.methods}
    do:
      cmd: python -m stages.fit ${key} build/split/fit.parquet build/trials
      deps: [stages/fit.py, build/code/calibrate, build/split/fit.parquet]
      params:
        - seed
        - fit.folds
        - fit.max_rows
        - fit.methods.${key}
      outs:
        - build/trials/${key}

  select:
    cmd: python -m stages.select build/trials build/calibrator
    deps: [stages/select.py, build/code/calibrate, build/trials]
    params: [seed, fit, select]
    outs:
      - build/calibrator

  conformalize:
    cmd: python -m stages.conformalize build/split build/calibrator build/clusters models/bundle
    deps:
      - stages/conformalize.py
      - build/code/conformalize
      - build/split/fit.parquet
      - build/split/conformal.parquet
      - build/calibrator
      - build/clusters
    params: [seed, fit.max_rows, conformal, decisions]
    outs:
      - models/bundle

  evaluate:
    cmd: python -m stages.evaluate models/bundle build/split/test.parquet reports
    deps: [stages/evaluate.py, build/code/evaluate, models/bundle, build/split/test.parquet]
    params: [evaluate]
    outs:
      - reports/metrics.json
      - reports/evaluation.json
      - reports/plots

  plot:
    cmd: python -m stages.plot reports/evaluation.json reports/figures
    deps: [stages/plot.py, build/code/report, reports/evaluation.json]
    outs:
      - reports/figures

  register:
    cmd: >-
      python -m stages.register models/bundle build/split reports/evaluation.json reports/figures
      build/standing.json
    always_changed: true  # nor can it see the registry
    deps: [stages/register.py, models/bundle, build/split, reports/evaluation.json, reports/figures]
    params: [registry]
    outs:
      - build/standing.json

  report:
    cmd: >-
      python -m stages.report reports/evaluation.json reports/figures build/standing.json
      reports/report.html
    deps:
      - stages/report.py
      - build/code/report
      - reports/evaluation.json
      - reports/figures
      - build/standing.json
    params: [seed, data, model, split, cluster, fit, select, conformal, decisions, evaluate]
    outs:
      - reports/report.html:
          cache: false  # a change of champion rewrites a line of it

metrics:
  - reports/metrics.json

plots:
  - Reliability:
      x: confidence
      y:
        reports/plots/uncalibrated.json: accuracy
        reports/plots/calibrated.json: accuracy
  - Risk and coverage:
      x: accepted
      y:
        reports/plots/risk_coverage.json: error
