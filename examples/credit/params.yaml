seed: 0

data:
  path: loans.csv
  classes: [repaid, default]
  group: customer            # a customer's loans are not independent
  segments: [channel]

model:
  kind: predictions

fit:
  folds: 5
  max_rows: 100000
  methods:
    identity: {}
    platt: {}
    quadratic: {}

conformal:
  per: class                 # or the defaults would be left out of every set

decisions:
  costs: {miss: 20, false_alarm: 1, review: 0.4}
  min_recall: 0.8            # of the defaults, decline or review at least this share
  max_error: 0.005

registry:
  name: credit

# DVC needs these sections to exist. Empty, they take the defaults.
split: {}
cluster: {}
select: {}
evaluate: {}
