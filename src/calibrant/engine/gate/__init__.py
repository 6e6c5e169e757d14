"""Whether a challenger should replace the champion."""
