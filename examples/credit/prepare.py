"""Simulate loans of which 2% default, train a model on some, and write its scores on the rest.

The data is made up. The model is trained on balanced classes, as is common with a rare one, so its
probabilities are far too high. A customer may have several loans, which tend to fail together.
"""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

CUSTOMERS, LOANS, TRAINING_CUSTOMERS = 60_000, 100_000, 15_000

random = np.random.default_rng(0)
customer = random.integers(CUSTOMERS, size=LOANS)
late_payments, luck = random.poisson(0.6, CUSTOMERS), random.normal(0, 0.6, CUSTOMERS)
loans = pd.DataFrame(
    {"late_payments": late_payments[customer], "debt_ratio": random.beta(2, 4, LOANS)}
)
log_odds = -8.7 + 1.3 * loans["late_payments"] + 7 * loans["debt_ratio"] + luck[customer]
defaults = random.random(LOANS) < 1 / (1 + np.exp(-log_odds))

is_training = customer < TRAINING_CUSTOMERS
model = LogisticRegression(class_weight="balanced").fit(loans[is_training], defaults[is_training])
scores = {
    "customer": customer,
    "channel": random.choice(["branch", "broker", "online"], LOANS, p=[0.3, 0.1, 0.6]),
    "prob_default": model.predict_proba(loans)[:, 1],
    "label": np.where(defaults, "default", "repaid"),
}
pd.DataFrame(scores)[~is_training].to_csv("loans.csv", index_label="id")
