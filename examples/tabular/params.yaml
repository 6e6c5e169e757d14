seed: 0

data:
  path: customers.csv
  classes: [stays, leaves]   # in the model's order
  segments: [plan, country]  # the report gives a table for each

model:
  kind: xgboost
  weights: model.json
  features: shap

fit:
  folds: 5
  max_rows: 100000
  methods:
    identity: {}
    temperature: {}
    platt: {}
    clustered: {}

conformal:
  per: plan                  # 90% coverage on each plan

decisions:
  max_error: 0.15

registry:
  name: churn

# DVC wants these sections to be there. Empty, they take the defaults.
split: {}
cluster: {}
select: {}
evaluate: {}
