"""From labelled rows to a bundle, as the settings ask."""
