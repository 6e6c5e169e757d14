seed: 0

data:
  path: customers.csv
  classes: [stays, leaves]   # in the model's order
  segments: [plan, country]  # each gets a table in the report, and a correction if need be

model:
  kind: xgboost
  weights: model.json
  features: columns

fit:
  folds: 5
  max_rows: 100000
  methods:
    identity: {}
    temperature: {}
    platt: {}
    boosted: {}

select:
  correct_segments: true

conformal:
  per: plan                  # 90% coverage on each plan

decisions:
  max_error: 0.15

registry:
  name: churn

# DVC needs these sections to exist. Empty, they take the defaults.
split: {}
cluster: {}
evaluate: {}
