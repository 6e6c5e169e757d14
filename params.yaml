# The settings that most projects change. Calibrant's docs/params.md lists them all.
# After an edit, `dvc repro` reruns only what the edit affects.

seed: 0
plugins: []                  # Python files with calibrators of your own

# The labelled rows, which the model must not have been trained on.
data:
  path: data/example/images.parquet
  classes: [T-shirt, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]

# kind: predictions, torch, torchvision, timm, transformers, causal_lm, xgboost or lightgbm.
model:
  kind: torch
  name: data/example/cnn.py:SmallCNN
  weights: data/example/weights.safetensors
  layer: hidden              # its activations are the features to cluster
  image_mode: L

compute:
  device: auto               # CUDA when there is one
  scheduler: null            # a Dask scheduler's address, to use more machines

split:
  by: id                     # a hash of each row's id or group; or time
  fit: 0.5                   # all that is fitted, tuned or chosen sees only these rows
  conformal: 0.25            # these set the thresholds, and the rest are for testing

cluster:
  clusters: null             # null uses the elbow rule
  algorithm: kmeans          # or agglomerative

fit:
  folds: 5
  max_rows: 100000           # beyond this, fits take a seeded sample
  # One line for each calibrator, with any options in the braces. The others are smart, pts,
  # platt, beta, classwise, vector, dirichlet, histogram, spline and floor. `a+b` chains two.
  methods:
    identity: {}
    temperature: {shrinkage: 2}
    margin: {}
    isotonic: {}
    quadratic: {}            # skipped unless there are two classes
    structured: {}
    dirichlet+margin: {}
    clustered: {}            # skipped unless there are features
    boosted: {}              # likewise

select:
  keep_prediction: false     # true admits only methods that never change the predicted class
  logits_only: false         # true admits only methods that need no features or segments
  correct_segments: true     # false only reports on data.segments

conformal:
  alpha: 0.1                 # the share of sets that may miss the true label; or a list
  score: auto                # or lac, aps, raps, saps
  energy: null               # true or false; null lets `auto` try it
  per: null                  # class, cluster or a segment, for coverage in each (Mondrian)
  allow_empty: true

decisions:
  audit_rate: null           # the share of rows marked `audit`, to label whatever was decided
  max_error: 0.02            # at most this share of accepted rows is wrong...
  confidence: 0.9            # ...with this confidence
  guard: true                # accept nothing while recent rows are unlike those it was certified on
  costs: null                # such as {miss: 20, false_alarm: 1, review: 0.4}, for each row's action
  min_recall: null           # the share of positives to flag or review, with that confidence
  min_precision: null        # the share of flagged rows to be right, likewise
  review_capacity: null      # the largest share of rows to review
  max_total_error: null      # the limit of a cascade, whose second model's answers are data.fallback
  false_alarm_rate: 0.01     # the share of ordinary rows flagged as unfamiliar

evaluate:
  bins: 15
  ood: null                  # out-of-distribution rows, in the same form as data.path

# The registry is mlflow.db in this folder, unless MLFLOW_TRACKING_URI is set.
registry:
  name: fashion-mnist
  approval: auto             # with manual, a version waits for `calibrant promote`
  switch: manual             # a new model.version waits for `calibrant switch` to be the default
  share_code: true           # an online update stores no copy of the code that predicts

# For `python -m flows.recalibrate`.
monitor:
  incoming: data/incoming    # where production drops predictions, and labels
  labels: null               # how rows get labels: fair (representative), by_score or audit; null checks
  mature_after: null         # how long until a row's label is complete, such as 60d
  retention: 400d            # how long to keep production's rows; null keeps all

recalibrate:
  steer: true                # recalibrate online with each batch of representative labels
  rows: 2000                 # a refit takes all labels since the shift, and at least this many
  min_labels: 500
  webhook: null              # a URL for alerts; or set CALIBRANT_WEBHOOK, to keep it out of git
