"""Telling a person who is not watching: the webhook, and the journal that `status` reads."""
