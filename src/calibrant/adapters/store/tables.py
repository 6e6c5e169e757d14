"""The store's tables. Any change here needs a revision in `migrations/versions/`.

Times are in seconds since 1970. A `key` is a 64-bit hash of a row's id.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()
UNTRIED = "has yet to be tried"
"""Why an alert is `undelivered` when it is first stored."""

# One row: the sequence that numbers batches, and the state and findings of the scheduled flow.
state = Table(
    "state",
    metadata,
    Column("last_batch", Integer, nullable=False),
    Column("cron", Text),
    Column("scheduled", Double),
    Column("running", Double),
    Column("finished", Double),
    Column("failure", Text),
    Column("comparisons", JSON),  # of base models, on the rows that both have scored
    Column("identity", Text),  # random; the registry notes which store holds its history
    Column("project", Text),  # its name, if the store is shared
    Column("holder", Text),  # the fencing token of the last flow to take the lock
    Column("settings", JSON),  # the `monitor` section, as the last flow had it
)

# What one upload added: predictions, labels or both.
batches = Table(
    "batches",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("model", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("digest", Text, nullable=False, index=True),
    Column("received", Double, nullable=False),
    Column("stored", Double, nullable=False),
    Column("rows", Integer, nullable=False),
    Column("labels", Integer, nullable=False),
    Column("first_date", Double),
    Column("last_date", Double),
    Column("labelled", Integer, nullable=False),  # how many of its rows have a label by now
    Column("first_label", Integer),  # the batch that brought the earliest of those
    Column("last_label", Integer),  # and the one that brought the latest
    Column("declared", Text),  # the `model_version` that its sender gave, if any
    Column("resembles", Text),  # another base model, whose scores its rows seem to hold
)

# A batch's rows without their labels, in parts that each fit in memory.
scores = Table(
    "scores",
    metadata,
    Column("batch", Integer, primary_key=True, autoincrement=False),
    Column("part", Integer, primary_key=True, autoincrement=False),
    Column("parquet", LargeBinary, nullable=False),
)

# The index from a row's id to its batch. Each base model may have scored the id once.
predictions = Table(
    "predictions",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("batch", Integer, primary_key=True, autoincrement=False),
    Column("scores_hash", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

# What a service answered for a batch's rows, and for any that it had answered before.
answers = Table(
    "answers",
    metadata,
    Column("batch", Integer, primary_key=True, autoincrement=False),
    Column("bundle", Text, nullable=False),  # the hash of the one that answered
    Column("parquet", LargeBinary, nullable=False),
)

# The index to those further answers, whose rows `predictions` has under an earlier batch.
repeats = Table(
    "repeats",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("batch", Integer, primary_key=True, autoincrement=False),
    sqlite_with_rowid=False,
)

# What services have logged, until the flow takes it in.
inbox = Table(
    "inbox",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("received", Double, nullable=False),  # by the database's clock
    Column("version", Integer),  # that which answered its rows, or 0; null for labels
    Column("kind", Text, nullable=False),  # entries that share this can be joined
    Column("rows", Integer, nullable=False),
    Column("arrow", LargeBinary, nullable=False),
    Column("problem", Text),  # why the flow could not take it in
)

# A label is kept with each base model's row of its id. A correction is appended: of a row's
# labels, that of the latest batch counts.
labels = Table(
    "labels",
    metadata,
    Column("target", Integer, primary_key=True, autoincrement=False),  # its row's batch, if > 0
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("batch", Integer, primary_key=True, autoincrement=False, index=True),
    Column("name", Text),  # the class, or null if it was withdrawn or the row can have none
    Column("first_batch", Integer, nullable=False),  # that which first gave the row this class
    Column("labelled_at", Double, nullable=False),
    sqlite_with_rowid=False,
)

# The rows that were drawn for labelling, each with its chance of that.
samples = Table(
    "samples",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("batch", Integer, primary_key=True, autoincrement=False),  # that of its label
    Column("inclusion", Double, nullable=False),
    sqlite_with_rowid=False,
)

# Each sender of uploads, with what its last one held, since the next may repeat that.
sources = Table(
    "sources",
    metadata,
    Column("name", Text, primary_key=True),
    Column("revision", Text, nullable=False),
    Column("uploads", Integer, nullable=False),
    Column("contents", LargeBinary, nullable=False),
    Column("answers", Integer),  # how many of a growing log's answers are stored
)

checks = Table(
    "checks",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("model", Text, nullable=False),
    Column("last_batch", Integer, nullable=False),
    Column("at", Double, nullable=False),
    Column("checked", Integer, nullable=False),
    Column("champion", Integer, nullable=False),
    Column("record", JSON, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("text", Text, nullable=False),
    Column("undelivered", Text),
    Column("is_refused", Boolean),  # for good, so that it is not sent again
)
