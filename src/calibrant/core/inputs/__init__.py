"""From the scores, labels and other columns that users give, to checked `Rows`.

`reader` is the one way in. Its sources are `in_memory`, a file's batches and a request's body.
"""
